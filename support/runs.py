"""A trained model, with all that is needed to use it. `sample.load` returns one.

Axes: B batch, K samples, H observed frames, F future frames, J joints, C coordinates, A cue width.
"""

import argparse
import ast
import hashlib
import inspect
import linecache
import re
import sys
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from beyond.residual_diffusion import ResidualDiffusion
from beyond.rollout import rollout_forecast
from datasets import Body, Windows, corrupt_cue, find_cue_key, parse_cue
from sources.clip import NO_OPTIONS, PROTOCOLS, Clip, ReadOptions, get_cue_geometry
from sources.files import InputError
from sources.loading import get_data_name
from sources.preprocessing import MAX_JOINT_SPEED
from sources.records import DataRecord
from support import ROOT
from support.checkpoints import (
    Checkpoint,
    encode_settings,
    load_checkpoint,
    load_weights,
    save_checkpoint,
)
from support.cli import Flags, Parser, add_reading_flags, get_field_parser
from support.devices import add_device_flag, select_device, use_seed
from support.forecasters import (
    Forecaster,
    Sampling,
    get_parameter_names,
    supports_residual_diffusion,
)

MAX_FRAMES, MAX_FUTURE_BYTES = 10_000, 2 * 2**30  # of one call's futures
CPU = torch.device("cpu")
# Beside the files of a model's classes, these shape its training and its forecasts.
SHARED_CODE = (
    "dct",
    "beyond/augment",
    "beyond/body_frame",
    "beyond/optimizers",
    "beyond/postprocess",
)


@dataclass
class Run:
    model: Forecaster  # the network is model.network
    settings: SimpleNamespace  # train.py's Settings, as they were then
    config: Flags  # the network's sizes, and values that were measured in training
    record: DataRecord  # which clips it was trained, validated and tested on
    explicit_flags: list[str] = field(default_factory=list)  # by which --resume finds it again
    code: dict[str, str] = field(default_factory=dict)  # of hash_code, when it was trained
    history: list[dict[str, float]] = field(default_factory=list)  # a row for each validation
    unfinished: str = ""  # if so, how far it came
    is_saved: bool = False  # whether this process has written a checkpoint of it

    @property
    def body(self) -> Body:
        return self.model.body

    @property
    def device(self) -> torch.device:
        return self.model.scale.device

    def to_checkpoint(self) -> Checkpoint:
        """All that `load` needs, but for the weights and the number of steps."""
        return {
            "config": self.config,
            "body": asdict(self.body),
            "code": self.code,
            "typed": self.explicit_flags,
            "history": self.history,
            **encode_settings(vars(self.settings)),
            **self.record.to_checkpoint(),
        }

    def save_checkpoint(self, directory: Path, steps: int, weights: Any, parts: list[Any]) -> None:
        """`weights` are the best so far, and `parts` hold the state that resuming needs."""
        values = {"steps": steps, "weights": weights, "state": [x.state_dict() for x in parts]}
        save_checkpoint(directory, self.to_checkpoint() | values)
        self.is_saved = True

    def set_temperature(self, temperature: float) -> None:
        self.config["temperature"] = self.model.options["temperature"] = temperature

    def find_changed_code(self) -> list[str]:
        """The names of the model's source files that were edited after it was trained."""
        current = hash_code(self.model) if self.code else {}
        return [name for name, digest in current.items() if digest not in self.code.values()]

    def describe_data(self, data: str | None = None) -> str:
        trained_on = get_data_name(self.settings.data)
        used = get_data_name(data) if data else trained_on
        return used if used == trained_on else f"{used} (trained on {trained_on})"

    def get_title(self, data: str | None = None) -> str:
        text = f"{self.settings.model} on {self.describe_data(data)}"
        return f"{text}, {self.unfinished}" if self.unfinished else text

    def get_warnings(self) -> dict[str, str]:
        """What every output must say of this run."""
        changed = ", ".join(self.find_changed_code())
        warnings = {
            "unfinished": self.unfinished,
            "edited": changed and f"{changed} changed after training",
        }
        return {key: text for key, text in warnings.items() if text}

    # Forecasting ----------------------------------------------------------------------------------

    def forecast(
        self,
        past: ndarray,
        cue: ndarray | None = None,
        samples: int = 50,
        seed: int = 0,
        known: ndarray | None = None,
        frames: int | None = None,
        is_z_up: bool = False,
        **options: Any,
    ) -> ndarray:
        """The futures (K, F, J, C) that follow the last H frames of past (T, J, C) and cue (T, A).

        Frames come at `body.fps`. With a batch axis in front, the result has one too. `known` is
        (F, J, C), NaN where free; `frames` replaces F; `options` are the fields of Sampling.
        `is_z_up` vouches for a body that seems to be on its side. K is 1 for a deterministic model.
        """
        sampling = parse_sampling(samples=samples, seed=seed, **options)
        key, width = self.body.cue_key, self.body.cue_dim
        if key and cue is None:
            raise InputError(f"this run reads {key}: pass a cue of shape (frames, {width})")
        past = convert_array(past, "past")
        cue = convert_array(cue, "cue") if key else np.zeros(past.shape[:1])
        is_batch = past.ndim == 4
        if not is_batch:
            past, cue = past[None], cue[None]
        elif not len(past) or cue.shape[:1] != past.shape[:1]:
            raise InputError(f"forecast: {len(past)} pasts need as many cues, not {cue.shape}")
        if key and parse_cue(self.settings.cue)[0] == "random":  # it was trained on noise
            self.record.statistics["cues"].get(key, {}).pop("range", None)
        windows = [
            self.record.prepare_window(*window, key, self.settings.observe, is_z_up)
            for window in zip(past, cue)
        ]
        pasts, cues = (torch.from_numpy(np.stack(arrays)) for arrays in zip(*windows))
        futures = self.predict_frames(pasts, cues, sampling, known, frames).numpy()
        return futures if is_batch else futures[0]

    def predict_frames(
        self, past: Tensor, cue: Tensor, sampling: Sampling, known: Any = None, frames: Any = None
    ) -> Tensor:
        """(B, H, J, C) and (B, H, A) -> (B, K, frames, J, C), seeded. `past` is not checked."""
        horizon, run = self.settings.horizon, self
        frames = horizon if frames is None else frames
        if frames not in range(1, max(MAX_FRAMES, horizon) + 1):
            raise InputError(f"frames must be a whole number from 1 to {MAX_FRAMES}, not {frames}")
        frames = int(frames)
        self.check_future_size(len(past), sampling, frames)
        if known is not None:
            known = self.check_known(known, past, frames)
            network = self.model.network
            can_inpaint = supports_residual_diffusion(type(network))
            if sampling.exact and can_inpaint and not isinstance(network, ResidualDiffusion):
                # Least-squares inpainting is our option, so our subclass does it.
                model = build_model(self.settings, self.config | {"inpaints": True}, self.body)
                size = {"network.body_size": self.body.size * self.model.scale}
                model.load_state_dict(self.model.state_dict() | size, strict=False)
                run = replace(self, model=model.to(self.device))
        with use_seed(sampling.seed, self.device):
            return rollout_forecast(
                run.predict_horizon, self.body, past, cue, sampling, known, frames, horizon
            )

    def predict_horizon(
        self, past: Tensor, cue: Tensor, sampling: Sampling, known: Tensor | None = None
    ) -> Tensor:
        """One horizon, from torch's random generator as it stands."""
        known = None if known is None else known.to(self.device)
        futures = self.model.forecast(past.to(self.device), cue.to(self.device), sampling, known)
        if not futures.sum().isfinite():
            if not any(row["step"] for row in self.history):
                raise FloatingPointError("the untrained model forecasts NaN or infinity")
            raise InputError("the forecast is not finite: training has diverged; try a lower --lr")
        return futures.cpu()

    def check_future_size(self, window_count: int, sampling: Sampling, frames: int) -> None:
        """Refuse at once what would not fit in memory."""
        samples = sampling.samples if self.model.is_stochastic else 1
        size = 4 * window_count * samples * frames * self.body.joints * self.body.coordinates
        if size > MAX_FUTURE_BYTES:
            raise InputError(
                f"these futures would take {size / 2**30:.1f} GB, and the limit is "
                f"{MAX_FUTURE_BYTES >> 30} GB; ask for fewer samples, frames or windows"
            )

    def check_known(self, known: Any, past: Tensor, frames: int) -> Tensor:
        """Return the known values as (B, frames, J, C), NaN where free."""
        if "known" not in get_parameter_names(self.model.network.__class__, "forecast"):
            raise InputError(f"known values need a model that inpaints, not {self.settings.model}")
        values = torch.tensor(convert_array(known, "known"))
        shape = (len(past), frames, *past.shape[2:])
        if values.shape not in (shape, shape[1:]):
            raise InputError(f"known has shape {tuple(values.shape)}, not {shape[1:]}")
        if values.isinf().any():
            raise InputError("known holds infinite values; mark what is free with NaN")
        if self.body.coordinates == 3 and not values[..., 0].isnan().equal(values[..., 1].isnan()):
            raise InputError("known has only one of x and y; only the height can be given alone")
        if PROTOCOLS[self.body.protocol].rooted and values[..., 0, :].nan_to_num().any():
            raise InputError("known moves joint 0, which this run's protocol holds at the origin")
        seconds = torch.arange(1, frames + 1)[:, None] / self.body.fps  # (frames, 1)
        distance = (values - past[:, -1:]).nan_to_num().norm(dim=-1)  # (B, frames, J)
        if (distance > MAX_JOINT_SPEED[3] * seconds + self.body.size).any():
            raise InputError("known holds a point that no body can reach in time; check its units")
        if past.shape[2] > 1 and (values == 0).flatten(-2).all(dim=-1).any():
            raise InputError("known holds a pose of zeros; mark what is free with NaN")
        return values.expand(shape)

    def gates(self, past: Tensor, cue: Tensor) -> Tensor | None:
        """Compute Eq. 3's gate in each observed frame (B, H), if the model has one."""
        gates = self.model.compute_gates(past.to(self.device), cue.to(self.device))
        return None if gates is None else gates.cpu()

    def show(
        self, past: ndarray, futures: ndarray, truth: ndarray | None = None, **options: Any
    ) -> object:
        """Play a forecast in a notebook. `options` may hold `gaze`, `known` and `side`."""
        from support.plotting import InlineAnimation  # matplotlib takes half a second to import

        past, futures = np.asarray(past), np.asarray(futures)
        futures = futures[None] if futures.ndim == 3 else futures
        if past.ndim != 3 or futures.ndim != 4 or futures.shape[2:] != past.shape[1:]:
            raise InputError("show takes one past (T, J, C) and its futures (K, F, J, C)")
        past = past[-self.settings.observe :]
        return InlineAnimation(past, futures, truth, **self.get_drawing_options() | options)

    def get_drawing_options(self) -> Flags:
        body = self.body
        return dict(parents=body.parents, fps=body.fps, aspect=body.aspect, title=self.get_title())

    # Data -----------------------------------------------------------------------------------------

    def select_cue(self, clips: list[Clip], cue: str | None = None) -> Body:
        """Return the run's body, with the key under which these clips hold --cue."""
        cue = cue or self.settings.cue
        trained_key = self.body.cue_key
        if not trained_key or parse_cue(cue)[0] in ("none", "random"):
            return self.body
        default_keys = ("gaze", "head") if trained_key == "gaze" else (trained_key,)
        key = find_cue_key(cue, default_keys, clips, "--cue none does without it")
        if get_cue_geometry(key) != get_cue_geometry(trained_key):
            raise InputError(f"--cue {key} cannot stand in for {trained_key}, which this run reads")
        self.record.check_cue(clips, key, trained_key)
        return replace(self.body, cue_key=key)

    def build_windows(
        self, clips: list[Clip], cue: str | None = None, dense: bool = False
    ) -> Windows:
        """`cue` replaces the run's own --cue."""
        settings = self.settings
        body = self.select_cue(clips, cue)
        if not body.feet:  # format 1 did not store them, and the metrics need them
            body = replace(body, feet=Body.of(clips, None).feet)
        windows = Windows(clips, body, settings.observe, settings.horizon, dense)
        coverage = windows.measure_cue_coverage()
        if not coverage:
            windows.cue_label = "no cue"
        elif coverage < 0.9:
            windows.cue_label += f" in {coverage:.0%} of windows"
        return corrupt_cue(windows, parse_cue(cue or settings.cue)[0], settings.seed)

    def check_cue_coverage(self, windows: Windows, cue: str | None = None) -> None:
        """Refuse windows that lack the cue far more often than the training windows did."""
        coverage = windows.measure_cue_coverage()
        expected = self.config.get("cue_coverage", 1)
        if self.body.cue_key and (cue or self.settings.cue) != "none" and coverage < expected / 2:
            raise InputError(
                f"{windows.clips[0].source}: only {coverage:.0%} of the test windows have "
                f"{windows.body.cue_label}; leave out the clips without it, or pass --cue none"
            )

    def test_windows(
        self, cue: str | None = None, data: str | None = None, options: ReadOptions = NO_OPTIONS
    ) -> Windows:
        """Load the recorded test split, or that of other `data` less what the run has seen."""
        window = self.settings.observe, self.settings.horizon
        clips = self.record.load_test_clips(data, options, *window)
        windows = self.build_windows(clips, cue)
        if data:
            self.check_cue_coverage(windows, cue)
        return windows


def parse_sampling(**options: Any) -> Sampling:
    """Give `run.forecast`'s options the checks that the commands make of their flags."""
    known_fields = {field.name: field for field in fields(Sampling)}
    values = {}
    for key, value in options.items():
        if key not in known_fields:
            raise InputError(f"forecast: has no option {key}, only {', '.join(known_fields)}")
        if value is None:
            continue
        parse = get_field_parser(known_fields[key])
        if parse is bool and value not in (True, False):
            raise InputError(f"forecast: {key} must be True or False, not {value!r}")
        try:
            values[key] = parse(value if parse is bool else str(value))
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise InputError(f"forecast: {key}: {error}") from None
    return Sampling(**values)


def convert_array(values: Any, name: str) -> ndarray:
    try:
        values = values.detach().cpu() if torch.is_tensor(values) else values
        values = np.ma.asarray(values, np.float32).filled(np.nan)
        return np.asarray(values, order="C")  # torch cannot take a reversed view
    except ValueError, TypeError:
        raise InputError(f"forecast: {name} must be an array of numbers") from None


def hash_code(model: Forecaster) -> dict[str, str]:
    """Hash the definitions in each source file of a model. Comments and layout do not count."""
    paths = {str(ROOT / f"{name}.py") for name in SHARED_CODE}
    for base in {base for module in model.modules() for base in type(module).__mro__}:
        if base.__module__.partition(".")[0] not in ("torch", "support", *sys.stdlib_module_names):
            methods = filter(inspect.isfunction, vars(base).values())
            paths |= {inspect.unwrap(method).__code__.co_filename for method in methods}
    digests = {}
    for path in sorted(paths):
        linecache.checkcache(path)
        tree = ast.parse("".join(linecache.getlines(path)))  # linecache also knows notebook cells
        definitions = ast.ClassDef, ast.FunctionDef, ast.Assign
        nodes = [node for node in tree.body if isinstance(node, definitions)]
        text = re.sub(r'(?s)\s*""".*?"""', "", "".join(map(ast.unparse, nodes)))  # no docstrings
        digests[Path(path).name] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return digests


def build_model(settings: SimpleNamespace, config: Flags, body: Body) -> Forecaster:
    """A flag that is None, or that a stored run lacks, leaves the constructor's default."""
    options = config | {key: value for key, value in vars(settings).items() if value is not None}
    with use_seed(settings.seed, CPU):
        return Forecaster(options, body).eval()


def restore_run(checkpoint: Checkpoint, name: str | Path) -> Run:
    settings = SimpleNamespace(**checkpoint["settings"])
    config = checkpoint["config"]
    model = build_model(settings, config, Body(**checkpoint["body"]))
    load_weights(model, checkpoint["weights"], name)
    step = checkpoint["history"][-1]["step"]
    steps = checkpoint["steps"]
    unfinished = f"unfinished: step {step:,} of {steps:,}" if step < steps else ""
    stored = (checkpoint[key] for key in ("typed", "code", "history"))
    return Run(model, settings, config, DataRecord.from_checkpoint(checkpoint), *stored, unfinished)  # type: ignore[call-arg]


def load(run: str | Path, device: str | None = None) -> Run:
    result = restore_run(load_checkpoint(run), run)
    result.model.to(select_device(device))
    return result


def add_run_flags(parser: Parser) -> None:
    """Add the flags of every command that loads runs and their test windows."""
    parser.add_argument("--data", help="use these recordings' test split (default: the run's own)")
    add_device_flag(parser)
    add_reading_flags(parser)
