"""Train a model, score it on the test split, and draw its learning curves and a forecast.

    python train.py --model gat --horizon 30          on simulated data; writes runs/gat-30/
    python train.py --model gazemodiff --data PATH --out runs/mine

`--model gat` is the Gated Affect Transformer. This file reads in order: flags, data, model, loop,
results. The loss that a run minimises, which it also prints, is the method `loss` in:

    model               --recipe paper      the default recipe
    gat, concat, pose   gated_affect.py     beyond/residual_affect.py
    gazemodiff          diffusion.py        beyond/residual_diffusion.py
    mlp                                     beyond/mlp.py

To train a model of your own, add it to MODELS: see docs/models.md.
"""

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

import copy
import math
import time
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from beyond import MODELS, augment
from beyond.optimizers import OPTIMIZERS, Optimizer
from datasets import PAPER_WINDOWS, VAL_FRACTION, Batch, Body, Windows, find_cue_key, parse_cue
from diffusion import LEVELS
from evaluate import compute_baselines, compute_errors, compute_validation_score, evaluate
from sample import get_window_clip, select_example_window, write_forecast
from sources.clip import PROTOCOLS, Clip, ReadOptions
from sources.files import InputError
from sources.loading import read_clips
from sources.records import DataRecord
from sources.splits import Splits, make_splits
from support import checkpoints, cli, devices, reporting
from support import settings as flag_rules
from support.checkpoints import Checkpoint
from support.cli import Flags, flag
from support.forecasters import Sampling, get_family, get_model_class, is_stochastic
from support.runs import Run, build_model, hash_code, load, restore_run

# Flags --------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Settings(ReadOptions):
    """Each field is a flag, and reaches any model whose constructor has an argument of its name.

    A recipe replaces some of these defaults. A stored run that lacks a field gets the default, so
    let a new field's default be what the code did before.
    """

    model: str = flag("", "gat, concat and pose predict one future; the others sample", MODELS)
    data: str = flag("", "a file or directory of recordings (default: simulated)")
    cue: str = flag("real", "real, none, shuffled, random, an array's KEY, or shuffled:KEY")
    recipe: str = flag("default", "values for the omitted flags", ("default", "paper", "long"))
    observe: int = flag(0, "frames that the model observes (default: the paper's)", (2, 10_000))
    horizon: int = flag(0, "frames that it forecasts (default: the paper's)", (1, 10_000))
    val_fraction: float = flag(VAL_FRACTION, "with 0, the last weights are kept", (0, 0.8))
    fold: int | None = flag(None, "test on this fold of --folds, counted from 0", (0, 1000))
    folds: int | None = flag(None, "divide the subjects into so many folds", (2, 1000))
    size: str = flag("paper", "of the network: see SIZES", ("small", "medium", "paper"))
    dct_coefficients: int | None = flag(None, "how many a diffusion model keeps (10)", (2, 1000))
    optimiser: str = flag("adam", "with its schedule: see beyond/optimizers.py", OPTIMIZERS)
    lr: float | None = flag(None, "the peak learning rate", (1e-9, math.inf))
    steps: int | None = flag(None, "updates (the affect paper: ten epochs)", (1, 10**9))
    batch: int = flag(64, "windows in one update", (1, 4096))
    turn: bool = flag(False, "GazeMoDiff's augmentation: random rotation and mirroring")
    sample_steps: int | None = flag(None, "denoising steps in a forecast", (1, LEVELS))
    precision: str = flag("auto", "auto is the faster one", ("auto", "float32", "bfloat16"))
    seed: int = flag(0, "of the weights and batches, but not of the split", (0, cli.MAX_SEED))
    val_windows: int = flag(1000, "validate on so many, evenly spaced", (1, 10**9))
    test_windows: int = flag(2000, "score so many; evaluate.py scores all", (1, 10**9))
    init: str | None = flag(None, "fine-tune from this run's weights and normalisation")
    # Our options: see beyond/
    normalize: bool = flag(False, "centre each window, and apply one scale")
    relative: bool = flag(False, "predict the change from the last pose, in the body frame")
    loss: str = flag("squared", "squared is the model's own loss", ("squared", "distance"))
    augment: bool = flag(False, "random speed, size and mirroring")
    speed_jitter: float = flag(0.2, "with --augment, the largest change of speed", (0, 0.9))
    posture_jitter: float = flag(0.0, "rotate each bone by so many radians, at random", (0, 1))
    time_reversal: float = flag(0.0, "the fraction of training windows played backwards", (0, 1))
    blur: float = flag(0.0, "with --augment, the noise on the conditioning input", (0, 10))
    smooth: bool = flag(False, "a basis that starts at the last pose, in place of the DCT")
    contact: bool = flag(False, "a loss on velocities, and on foot skating")
    polish: bool = flag(False, "post-processing: continuity, foot contact and bone lengths")
    temperature: float | None = flag(1.0, "of the initial noise (default: validated)", (0, 10))
    starts: int = flag(0, "also learn so many initial noise vectors", (0, 1000))


# A recipe is only values for the flags that you omit. A model of your own gets the recipes of
# "affect", or of "diffusion" if it is stochastic, less the options that it does not support.
# The papers' diffusion models also get --normalize, under every recipe.
OURS = dict(size="small", loss="distance", relative=True, optimiser="muon", augment=True)
OUR_AFFECT = OURS | dict(steps=600, batch=48, lr=1e-2)
OUR_SAMPLER = OURS | dict(val_windows=128, test_windows=256)
OUR_DIFFUSION = OUR_SAMPLER | dict(smooth=True, contact=True, polish=True, temperature=None)
OUR_DIFFUSION |= dict(steps=2000, batch=32, blur=0.2, sample_steps=4)
OUR_MLP = OUR_SAMPLER | dict(steps=1500, batch=128, lr=8e-3)
OUR_MLP |= dict(speed_jitter=0.0, posture_jitter=0.08, time_reversal=0.2)
GAZEMODIFF = dict(optimiser="adam-ema", batch=32, turn=True, sample_steps=100)
# The paper's rate is for its width of 512. With --size small or medium, its recipe takes these.
NARROW_GAZEMODIFF = dict(lr=2e-3, steps=2000, sample_steps=20, test_windows=60)
RECIPES: dict[str, dict[str, Flags]] = {
    "affect": {
        "paper": dict(seed=42),
        "default": OUR_AFFECT,
        "long": OUR_AFFECT | dict(steps=3000, lr=5e-3),
    },
    "diffusion": {
        # Not the paper's 783,000 steps, which no laptop would finish
        "paper": GAZEMODIFF | dict(steps=1000, val_windows=16, test_windows=4),
        "default": OUR_DIFFUSION,
        "long": OUR_DIFFUSION | dict(size="medium", steps=14_000, batch=64, blur=0.1),
    },
    "mlp": {
        "paper": {},
        "default": OUR_MLP,
        "long": OUR_MLP | dict(size="medium", steps=7000, lr=6e-3),
    },
}
SLIM_DIFFUSION = dict(layers=2, heads=2, graph_width=8, graph_blocks=1, dropout=0)
SIZES: dict[str, dict[str, Flags]] = {  # constructor arguments, for our classes only
    "affect": {
        "paper": dict(width=128),  # and the constructor's other defaults
        "medium": dict(width=96, dropout=0),
        "small": dict(width=48, dropout=0),
    },
    "diffusion": {
        "paper": dict(width=512),
        "medium": SLIM_DIFFUSION | dict(width=128, timesteps_per_window=2),
        "small": SLIM_DIFFUSION | dict(width=96, timesteps_per_window=4),
    },
    "mlp": {"medium": dict(width=128, query_width=128), "small": dict(width=128)},
}
TEMPERATURES = (1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0)  # the candidates of select_temperature


def resolve_settings(explicit_flags: Flags, inherited: Flags | None = None) -> Settings:
    """Take the flags that were given, then those that --init inherits, and then the recipe's."""
    flags = (inherited or {}) | explicit_flags
    if "model" not in flags:
        raise InputError(f"--model is needed: one of {', '.join(MODELS)} (see --help)")
    model_class = get_model_class(flags["model"])
    family = get_family(model_class) or ("diffusion" if is_stochastic(model_class) else "affect")
    recipe = RECIPES[family][flags.get("recipe", "default")]
    if recipe is RECIPES["diffusion"]["paper"] and flags.get("size", "paper") != "paper":
        recipe = recipe | NARROW_GAZEMODIFF
    values = flag_rules.adapt_recipe(recipe, model_class, flags) | flags
    flag_rules.check_flags(model_class, explicit_flags, values)
    return Settings(**{key: values[key] for key in values.keys() & vars(Settings())})


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    cli.add_flags(parser, Settings)
    parser.add_argument("--out", type=Path, help="the run's directory (default: new, in runs/)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="continue an interrupted run")
    add("--overwrite", action="store_true", help="replace --out, or this command's last run")
    devices.add_device_flag(parser)
    cli.add_reading_flags(parser)
    return parser


# Data and model -----------------------------------------------------------------------------------


def fill_window(settings: Settings, protocol: str) -> Settings:
    """The default H and F are those of the model's paper, or of a published benchmark."""
    observe, horizon = PAPER_WINDOWS[2]
    if is_stochastic(MODELS[settings.model]):
        observe, horizon = PROTOCOLS[protocol].window or PAPER_WINDOWS[3]
    return replace(
        settings, observe=settings.observe or observe, horizon=settings.horizon or horizon
    )


def split_data(settings: Settings, clips: list[Clip]) -> Splits:
    fold = (settings.fold or 0, settings.folds) if settings.folds else None
    splits = make_splits(clips, settings.observe, settings.horizon, settings.val_fraction, fold)
    for split in ("train", "val", "test") if settings.val_fraction else ("train", "test"):
        splits.require_windows(split, settings.data)
    return splits


def sample_batch(windows: Windows, settings: Settings, count: int) -> Batch:
    """Draw random training windows, with replacement, and augment them."""
    index, body = torch.randint(len(windows), (count,)), windows.body
    if settings.augment:
        can_mirror_cue = body.cue_geometry or not body.cue_key
        is_mild = not (is_stochastic(MODELS[settings.model]) and can_mirror_cue)
        batch = augment.augment_batch(windows, index, is_mild, settings.speed_jitter)
    else:
        batch = windows[index]
    if settings.posture_jitter:
        batch = augment.jitter_posture(batch, body, settings.posture_jitter)
    if settings.time_reversal:
        batch = augment.reverse_time(batch, settings.time_reversal)
    return augment.turn_and_mirror(batch, body) if settings.turn else batch


def create_run(settings: Settings, splits: Splits, parent: Run | None = None) -> Run:
    """Build an untrained model for these data, or one with the weights of `parent`."""
    model_class = MODELS[settings.model]
    record = DataRecord.from_splits(splits, settings.data, parent.record if parent else None)
    clips, cue_key = splits.clips["train"], None
    if parent:
        body, config = parent.select_cue(clips, settings.cue), dict(parent.config)
    else:
        if parse_cue(settings.cue)[0] != "none":
            keys = ("affect",) * (not is_stochastic(model_class)) + ("gaze", "head", "affect")
            cue_key = find_cue_key(settings.cue, keys, clips, "pass --cue KEY, or --cue none")
        sizes = SIZES.get(get_family(model_class) or "", {}).get(settings.size, {})
        body, config = Body.of(clips, cue_key), flag_rules.select_sizes(model_class, sizes)

    # The model is run.model.network. Its wrapper only applies the body frame and --polish.
    values = SimpleNamespace(**asdict(settings))
    run = Run(build_model(values, config, body), values, config, record)
    windows = run.build_windows(clips, dense=True)
    config["cue_coverage"] = windows.measure_cue_coverage()
    run.check_cue_coverage(run.build_windows(splits.clips["test"]))
    if parent:
        run.model.load_state_dict(parent.model.state_dict())
    else:
        with devices.use_seed(settings.seed, run.device):
            run.model.fit_normalization(*sample_batch(windows, settings, 1024))
    run.code = hash_code(run.model)
    run.to_checkpoint()  # refuse a setting that cannot be stored now, and not after the training
    return run


# The loop -----------------------------------------------------------------------------------------


def count_steps(settings: Settings, splits: Splits) -> int:
    return settings.steps or 10 * math.ceil(splits.count_windows("train") / settings.batch)


def fit(
    run: Run, settings: Settings, splits: Splits, directory: Path, resumed: Checkpoint | None = None
) -> None:
    """`model` learns. run.model is its moving average, which is validated and then forecasts."""
    windows, validation = run.build_windows(splits.clips["train"], dense=True), None
    if splits.clips["val"]:
        validation = run.build_windows(splits.clips["val"]).thinned(settings.val_windows)
    steps = count_steps(settings, splits)
    interval = min(max(steps // 10, 10), 500)  # between validations
    model = copy.deepcopy(run.model).train()
    device = run.device
    dtype = devices.select_dtype(device, settings.precision)
    optimizer = Optimizer(model, settings.optimiser, settings.lr, dtype)
    parts: list[Any] = [model, run.model, optimizer]  # whose state resuming needs
    best_weights, first_step, losses = {}, 0, []
    if resumed:
        for part, state in zip(parts, resumed["state"]):
            part.load_state_dict(state)
        best_weights, first_step = resumed["weights"], int(run.history[-1]["step"]) + 1
    compute_loss = devices.wrap_ddp(model)  # it calls the model's `loss`
    progress = cli.Progress("training", steps, max(first_step - 1, 0))

    for step in range(first_step, steps + 1):  # step 0 only validates the initial weights
        if step:
            # All that is random in a step depends on its number alone, so resuming is exact.
            devices.set_seed(hash((settings.seed, step, devices.get_rank())), device)
            past, cue, future = sample_batch(windows, settings, settings.batch).to(device)
            training_progress = (step - 0.5) / steps
            loss = compute_loss(past, cue, future, training_progress)
            optimizer.zero_grad()
            loss.backward()
            if not (optimizer.clip_grad_norm() + loss).isfinite():
                if step == 1:  # no learning rate is to blame yet
                    raise FloatingPointError("the model's first loss or its gradient is not finite")
                hint = f"lower --lr, or check the loss of {settings.model}"
                raise InputError(f"the loss or its gradient is not finite at step {step}; {hint}")
            optimizer.step(training_progress)
            optimizer.update_ema(run.model, model, step)
            losses.append(loss.item())
        if devices.get_rank() != 0:  # under torchrun, the first process does the rest
            continue

        row = {"step": step} | ({"loss": sum(losses) / len(losses)} if step else {})
        if step % interval == 0 or step == steps:
            # Validate, and keep the best weights.
            run.history, losses = [*run.history, row], []
            if validation:
                row["val_ade"] = compute_validation_score(run, validation)
            if not validation or all(row["val_ade"] < old["val_ade"] for old in run.history[:-1]):
                best_weights = copy.deepcopy(run.model.state_dict())
            if step == steps:
                run.model.load_state_dict(best_weights)
                if validation and settings.temperature is None:
                    run.set_temperature(select_temperature(run, validation))
            # Save. Under --overwrite, the old run stays whole until there are trained weights.
            if step or not checkpoints.holds_run(directory):
                run.save_checkpoint(directory, steps, best_weights, parts)
        if step and (step % 5 == 0 or step == steps):
            score = f"  validation ADE {run.history[-1]['val_ade']:.4f}" if validation else ""
            progress.print_update(step, f"loss {row['loss']:.4f}{score}")


def select_temperature(run: Run, validation: Windows) -> float:
    """Widen the initial noise until the energy score gets worse.

    Each denoising step predicts an average, and a model of few people is overconfident, so the
    truth lies outside the samples too often. Neither scatter nor collapse lowers the energy score.
    """
    best_temperature, best_score = TEMPERATURES[0], math.inf
    for temperature in TEMPERATURES:
        if (score := compute_validation_score(run, validation, temperature)) > best_score:
            break
        best_temperature, best_score = temperature, score
    return best_temperature


def estimate_seconds(run: Run, settings: Settings, splits: Splits) -> float:
    """Extrapolate the time of training and testing from one update and one short forecast."""
    windows, model = run.build_windows(splits.clips["train"]), copy.deepcopy(run.model).train()
    device = run.device
    dtype = devices.select_dtype(device, settings.precision)
    optimizer = Optimizer(model, settings.optimiser, settings.lr, dtype)
    for _ in range(2):  # the first call is slower
        start = time.perf_counter()
        past, cue, future = sample_batch(windows, settings, settings.batch).to(run.device)
        model(past, cue, future).backward()
        optimizer.step(0.5)
        optimizer.clip_grad_norm().item()  # this also waits for a GPU
    seconds = (time.perf_counter() - start) * count_steps(settings, splits)
    if steps := run.model.is_stochastic and settings.sample_steps:
        start = time.perf_counter()
        run.predict_horizon(past[:1], cue[:1], Sampling(sample_steps=2))
        test_count = min(settings.test_windows, splits.count_windows("test"))
        val_count = min(settings.val_windows, splits.count_windows("val"))
        # Eleven validations, each with a fifth of the samples
        step_count = test_count * steps + 11 / 5 * val_count * min(steps, 20)
        seconds += (time.perf_counter() - start) / 2 * step_count
    return seconds


# Results ------------------------------------------------------------------------------------------


def write_results(run: Run, splits: Splits, directory: Path) -> None:
    from support.plotting import draw_curves  # matplotlib takes half a second to import

    baseline = None
    if splits.clips["val"]:
        batch = run.build_windows(splits.clips["val"]).thinned(run.settings.val_windows)[:]
        futures = compute_baselines(batch)["repeat_last"]
        baseline = compute_errors(run, futures, batch.future)["ade"].mean().item()
        if min(run.history, key=lambda row: row["val_ade"])["step"] == 0:
            print("Training never beat the initial weights on validation, so those are kept.")
    draw_curves(directory / "curves.png", run.history, run.get_title(), baseline)
    test = run.build_windows(splits.clips["test"])
    window = get_window_clip(test, select_example_window(test), test.horizon)
    write_forecast(run, window, test.body, Sampling(samples=10), directory / "forecast.png")

    subset = test.thinned(run.settings.test_windows)
    metrics = evaluate(run, subset, Sampling())
    row = {f"{run.settings.model} ({test.cue_label})": [metrics]}
    print(reporting.format_table(run.describe_data(), row, run.body.coordinates))
    if len(subset) < len(test):
        command = cli.suggest_command("evaluate", directory)
        print(f"To be quick, that is a part of the test split. For all {len(test):,}: {command}")
    # This file is written last, as it marks the run as finished.
    reporting.write_json(directory / checkpoints.METRICS, metrics, checkpoints.METRICS_SIGNATURE)
    print(f"\nwrote {directory}: {', '.join(checkpoints.RUN_FILES)}")
    print(f"next, watch it move: {cli.suggest_command('sample', directory)}")


# From flags to results ----------------------------------------------------------------------------


def prepare_run(flags: Namespace) -> tuple[Settings, Splits, Run, Checkpoint | None]:
    """Return the run to train: a new one, one that begins from --init, or the one to --resume."""
    explicit = flag_rules.resolve_paths(cli.get_explicit_flags(flags, Settings))
    options, parent, inherited = cli.get_read_options(flags), None, None
    if flags.init:
        parent = load(flags.init, "cpu")
        inherited = flag_rules.get_inherited_flags(vars(parent.settings), explicit)
    if (flags.resume or flags.overwrite) and not flags.out:  # find the last run of this command
        settings = resolve_settings(explicit, inherited)
        matches = partial(flag_rules.matches_command, explicit, settings, fill_window)
        flags.out = checkpoints.find_run(settings.model, matches, unfinished_only=flags.resume)
    if flags.out:
        checkpoints.check_run_directory(flags.out, may_hold_run=flags.resume or flags.overwrite)

    if flags.resume and flags.out and checkpoints.holds_run(flags.out):
        resumed = checkpoints.load_checkpoint(flags.out)
        resumed["settings"] = flag_rules.get_resumed_settings(resumed, explicit, Settings)
        settings, run = Settings(**resumed["settings"]), restore_run(resumed, flags.out)
        window = settings.observe, settings.horizon
        splits = run.record.restore_splits(settings.data, options, *window)
        return settings, splits, replace(run, unfinished=""), resumed
    if flags.resume:
        print("there is no unfinished run with these settings to resume, so this one starts afresh")
    settings = resolve_settings(explicit, inherited)
    clips = (parent.record.read_clips if parent else read_clips)(settings.data, options)
    settings = fill_window(settings, clips[0].protocol)
    splits = split_data(settings, clips)
    run = replace(create_run(settings, splits, parent), explicit_flags=[*explicit])
    return settings, splits, run, None


def main(argv: list[str] | None = None) -> Path:
    flags = make_parser().parse_args(argv)
    device = devices.select_device(flags.device)
    settings, splits, run, resumed = prepare_run(flags)
    run.model.to(device)

    name, may_hold_run = f"{settings.model}-{settings.horizon}", flags.resume or flags.overwrite
    with (
        devices.join_process_group(device),
        checkpoints.acquire_run_directory(flags.out, name, may_hold_run) as directory,
    ):
        if devices.get_rank() == 0:
            paper = resolve_settings({"model": settings.model}, {"recipe": "paper"})
            action = "resuming" if resumed else "writing"
            print(reporting.format_plan(run, splits, asdict(paper)), action, directory)
            if settings.recipe != "default":
                seconds = estimate_seconds(run, settings, splits)
                print(f"expected time: about {cli.format_duration(seconds)}")
        try:
            fit(run, settings, splits, directory, resumed)
        except KeyboardInterrupt:
            hint = f"; nothing was saved, and {directory} is as it was"
            if resumed or run.is_saved:
                hint = "; to continue: " + cli.suggest_command(
                    "train", "--resume", "--out", directory
                )
            raise KeyboardInterrupt(hint) from None
        if devices.get_rank() == 0:
            write_results(run, splits, directory)
    return directory


if __name__ == "__main__":
    cli.run_command(main)
