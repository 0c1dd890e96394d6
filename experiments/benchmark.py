"""Time the models and the commands, each against a stated baseline. Run it on a quiet machine.

    python -m experiments.benchmark                          all four parts, on simulated data
    python -m experiments.benchmark update sampling          only these
    python -m experiments.benchmark commands --data PATH     on your recordings

update: one training step of GazeMoDiff. sampling: the futures of one window, through run.forecast.
affect: a whole training of gat. commands: each script from start-up to its last file, alone and
while another process keeps a core busy.
"""

import support  # isort: skip  (before torch: see support/__init__.py)

import subprocess
import sys
import timeit
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

import train
from experiments.report import format_markdown
from support import cli, devices

RECIPES: dict[str, Any] = {
    "paper recipe, float32": dict(recipe="paper", precision="float32"),
    "paper recipe, bfloat16": dict(recipe="paper", precision="bfloat16"),
    "default recipe": {},
}


def measure_seconds(function: Callable[[], object], budget: float = 0) -> float:
    """The median of the calls that `budget` seconds allow. The first of several is a warm-up."""
    durations: list[float] = []
    while sum(durations) <= budget:
        durations.append(timeit.timeit(function, number=1))
    return median(durations[1:] or durations)


def format_flags(arguments: Namespace, **flags: Any) -> list[str]:
    """The command line of train.py: --data, --cue and --steps, and then `flags`."""
    flags = cli.get_explicit_flags(arguments, train.Settings) | flags
    return [*map(cli.format_flag, flags, flags.values())]


def create_run(arguments: Namespace, model: str = "gazemodiff", **flags: Any) -> Any:
    """Return an untrained run on --device, its settings and its splits."""
    argv = format_flags(arguments, model=model, **flags)
    settings, splits, run, _ = train.prepare_run(train.make_parser().parse_args(argv))
    run.model.to(arguments.device)
    return run, settings, splits


def time_update(arguments: Namespace, **flags: Any) -> float:
    run, settings, splits = create_run(arguments, **flags)
    settings = replace(settings, steps=1, sample_steps=None)  # one update, and no testing
    return median(train.estimate_seconds(run, settings, splits) for _ in range(5))


def time_forecast(arguments: Namespace, samples: int = 50, known: int = 0, **flags: Any) -> float:
    """With the last `known` frames of the future given."""
    run, _, splits = create_run(arguments, **flags)
    past, cue, future = run.build_windows(splits.clips["test"])[:1]
    future[:, :-known] = torch.nan
    inputs = past, cue, samples, 0, future if known else None
    return measure_seconds(lambda: run.forecast(*inputs), arguments.seconds)


def time_training(arguments: Namespace, **flags: Any) -> float:
    run, settings, splits = create_run(arguments, "gat", **flags)
    with TemporaryDirectory() as directory:
        return measure_seconds(lambda: train.fit(run, settings, splits, Path(directory)))


def time_script(script: str, *words: str) -> dict[str, float]:
    def run_script() -> None:
        command = [sys.executable, str(support.ROOT / script), *words]
        if status := subprocess.call(command, stdout=subprocess.DEVNULL):
            sys.exit(status)  # the script has printed its error

    alone = measure_seconds(run_script)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            return {"alone": alone, "beside a busy core": measure_seconds(run_script)}
        finally:
            process.kill()


def print_timings(title: str, timings: dict[str, float]) -> None:
    baseline, *_ = timings.values()
    rows = [[name, f"{time:.4f}", f"{baseline / time:.2f}"] for name, time in timings.items()]
    print("\n" + format_markdown([[title, "seconds", "times as fast as the first"], *rows]))


FORECASTS = RECIPES | {
    "default recipe, from learned initial noise": dict(starts=50),
    "default recipe, the last 5 frames known": dict(known=5),
    "default recipe, 10,000 futures": dict(samples=10_000),
    "mlp": dict(model="mlp"),
}
TRAININGS = {"paper recipe": dict(recipe="paper"), "default recipe": {}}
PARTS: dict[str, Any] = {  # the title, the timer, and the flags of each row
    "update": ("one update of gazemodiff", time_update, RECIPES),
    "sampling": ("50 futures of one window", time_forecast, FORECASTS),
    "affect": ("a whole training of gat", time_training, TRAININGS),
    "commands": None,
}


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__, "python -m experiments.benchmark")
    add = parser.add_argument
    add("parts", nargs="*", choices=PARTS, help="default: all")
    add("--data", help="recordings that suit the models of those parts (default: simulated)")
    add("--cue", help="none for data without a cue")
    add("--models", nargs="+", default=["gat", "gazemodiff"], help="for commands")
    add("--steps", help="updates in a whole training (default: the recipe's)")
    add("--seconds", type=cli.make_number_parser(float, 0), default=8, help="for each forecast")
    devices.add_device_flag(parser)
    arguments = parser.parse_args(argv)
    device = arguments.device = str(devices.select_device(arguments.device))
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    skips_bfloat16 = device == "cpu" and not devices.HAS_BFLOAT16
    if skips_bfloat16:
        print("this CPU would emulate bfloat16, which takes minutes, so those rows are left out")
    for part in arguments.parts or PARTS:
        if PARTS[part]:
            title, timer, rows = PARTS[part]
            names = [name for name in rows if not (skips_bfloat16 and "bfloat16" in name)]
            print_timings(title, {name: timer(arguments, **rows[name]) for name in names})
            continue
        for model in arguments.models:
            data = arguments.data or train.resolve_settings({"model": model}).data
            with TemporaryDirectory() as directory:
                flags = format_flags(arguments, model=model, device=device, out=directory)
                for script, *words in (
                    ("datasets.py", data),
                    ("train.py", "--overwrite", *flags),
                    ("evaluate.py", "--device", device, directory),
                    ("sample.py", "--device", device, directory),
                ):
                    print_timings(f"{script}, {model}", time_script(script, *words))


if __name__ == "__main__":
    cli.run_command(main)
