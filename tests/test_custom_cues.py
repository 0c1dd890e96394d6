"""Any array of a clip can be the cue, and points and directions move with the body."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_argv, make_flags, write_subjects
from torch.testing import assert_close

import evaluate
import sample
import train
from beyond.augment import augment_batch, turn_and_mirror
from beyond.body_frame import BodyFrame
from datasets import Body, Windows, corrupt_cue
from sources.files import InputError
from sources.loading import write_clips
from sources.walkers import JOINTS, simulate_walkers

pytestmark = pytest.mark.usefixtures("in_empty_directory")
HEAD = JOINTS.index("head")


@pytest.fixture(scope="module")
def clips():
    """The "object" is the head, so it must go wherever the head is taken."""
    return [
        replace(clip, extras={"cup_point": clip.pose[:, HEAD]})
        for clip in simulate_walkers(subjects=4, seconds=6)
    ]


def test_point_cue_follows_augmentation_and_body_frame(clips):
    torch.manual_seed(0)
    windows = Windows(clips, body := Body.of(clips, "cup_point"), 8, 16)
    past, cue, _ = turn_and_mirror(
        augment_batch(windows, torch.arange(len(windows)), is_mild=True, speed_range=0), body
    )
    assert_close(cue, past[:, :, HEAD], atol=1e-4, rtol=0)
    frame = BodyFrame(past, body, scale=0.3)
    assert_close(frame.enter_cue(cue), frame.enter(past)[:, :, HEAD], atol=1e-4, rtol=0)
    past, shuffled, _ = corrupt_cue(windows, "shuffled", 0)[:]
    assert 0 < (shuffled[:, -1] - past[:, -1, HEAD]).norm(dim=-1).max() < 0.6


@pytest.mark.parametrize("model", ["gat", "gazemodiff", "mlp"])
def test_forecast_with_point_cue_is_equivariant(model, clips, capsys):
    write_clips(clips, "clips")
    directory = train.main(
        make_flags("clips", "--cue", "cup_point", "--val-fraction", 0, model=model, steps=3)
    )
    run = sample.load(directory)
    past, cue, _ = (x[0].numpy() for x in run.test_windows()[:1])
    rotation, shift = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]]), np.array([7, -3, 0])
    moved = run.forecast(past @ rotation + shift, cue @ rotation + shift, samples=2, frames=20)
    original = run.forecast(past, cue, samples=2, frames=20)
    np.testing.assert_allclose(moved, original @ rotation + shift, atol=1e-3)
    assert not np.array_equal(original, run.forecast(past, cue + 0.3, samples=2, frames=20))
    evaluate.main(make_argv(directory, "--cue", "shuffled", "--test-windows", 2))
    assert "(shuffled cup_point)" in capsys.readouterr().out


def test_channels_are_standardized_separately():
    signal = np.random.default_rng(0).normal(size=(90, 2)) * [1000, 0.001] + [500, 0]
    data = write_subjects("data", signal=signal)
    run = sample.load(train.main(make_flags(data, "--cue", "shuffled:signal")), "cpu")
    _, _, cue = run.model.transform_inputs(*run.test_windows()[:][:2])
    assert cue.std(dim=(0, 1)).tolist() == pytest.approx([1, 1], abs=0.35)
    with pytest.raises(
        InputError, match=r"has no sginal \(the cues there are affect, gaze, signal\)"
    ):
        train.main(make_flags(data, "--cue", "sginal"))
