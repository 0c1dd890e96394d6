"""What the tests of runs share: tiny recordings, tiny trainings, and a way to interrupt them."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import evaluate
import train
from support import ROOT
from support.checkpoints import load_checkpoint

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
TINY_FLAGS = "--observe 8 --horizon 16 --batch 2 --val-windows 1 --test-windows 1"
FINISHED_FILES = {"checkpoint.pt", "metrics.json"}


def write_recording(path, seed, frames=90, rate=30, **changes):
    """Three joints that sway, each recording in its own way. A change of None drops that key."""
    rng = np.random.default_rng(seed)
    time = np.arange(frames)[:, None, None] / rate
    pose = rng.random((3, 3)) + 0.2 * np.sin(
        rng.uniform(2, 4, (3, 3)) * time + 6 * rng.random((3, 3))
    )
    gaze, affect = rng.normal(size=(frames, 3)), rng.random((frames, 4))
    gaze /= np.linalg.norm(gaze, axis=1, keepdims=True)
    arrays = {"pose": pose, "fps": rate, "gaze": gaze, "affect": affect} | changes
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return arrays


def write_subjects(directory, indices=range(3), **changes):
    for index in indices:
        write_recording(Path(directory, f"person {index}", "take.npz"), index, **changes)
    return Path(directory)


def make_argv(*arguments):
    return [str(argument) for argument in arguments]


def make_flags(data, *extra, model="gat", steps=1):
    return make_argv(
        "--model", model, "--data", data, "--steps", steps, *TINY_FLAGS.split(), *extra
    )


def list_names(directory):
    return {path.name for path in Path(directory).iterdir()}


def read_metrics(run):
    return json.loads(Path(run, "metrics.json").read_bytes())


def get_scored_pasts(run, *extra):
    evaluate.main(make_argv(run, "--save", "scored.npz", "--samples", 1, *extra))
    with np.load("scored.npz") as saved:
        return {window.tobytes() for window in saved["past"]}


def assert_same_run(one, other):
    first, second = load_checkpoint(one), load_checkpoint(other)
    assert first["history"] == second["history"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["state"][0], second["state"][0], rtol=0, atol=0)
    assert read_metrics(one) == read_metrics(other)


def interrupt_training(argv, at_step=1):
    """Press Ctrl-C in that step, and return the hint. Checkpoints are at steps 0, 10, 20, ..."""
    update_ema = train.Optimizer.update_ema

    def update_or_interrupt(optimizer, average, model, step):
        if step == at_step:
            raise KeyboardInterrupt
        update_ema(optimizer, average, model, step)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt) as interrupt:
        patch.setattr(train.Optimizer, "update_ema", update_or_interrupt)
        train.main(argv)
    return str(interrupt.value)


@contextmanager
def skip_pictures():
    """Pictures take longer than these trainings. One thread, as in subprocesses, rounds alike."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("draw_curves", "draw_forecast"):
            patch.setattr(f"support.plotting.{name}", lambda *_, **__: None)
        yield
    torch.set_num_threads(thread_count)
