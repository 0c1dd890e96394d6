"""What run.forecast and sample.py give, and what they refuse."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    list_names,
    make_argv,
    make_flags,
    read_metrics,
    write_recording,
)
from numpy.testing import assert_allclose

import evaluate
import sample
import train
from sources.files import InputError
from sources.loading import read_clips, write_clips
from support.forecasters import Sampling

pytestmark = pytest.mark.usefixtures("in_empty_directory")
EXACT = 1e-5  # metres: float32, turned there and back


def load_with_window(directory):
    run = sample.load(directory)
    windows = run.test_windows()
    past, cue, future = windows[torch.tensor([len(windows) // 2])]
    return run, past[0].numpy(), cue[0].numpy(), future[0].numpy()


@pytest.fixture(scope="module")
def walker_run(gaze_run):
    return load_with_window(gaze_run)


@pytest.fixture(scope="module", params=["gat_run", "gaze_run"])
def any_run(request):
    """A run of each family, with a test window."""
    return load_with_window(request.getfixturevalue(request.param))


def test_forecast_depends_on_cue_and_not_on_future(any_run):
    run, windows = any_run[0], any_run[0].test_windows()

    def get_first_forecast():
        return next(evaluate.generate_forecasts(run, windows, Sampling(samples=3)))[0]

    before = get_first_forecast()
    windows.pose[windows.observe :] += 1
    windows.cue[windows.observe :] *= -1
    assert torch.equal(get_first_forecast(), before)
    windows.cue[: windows.observe] *= -1
    assert not torch.equal(get_first_forecast(), before)


def test_forecast_is_equivariant_to_rigid_motion(walker_run):
    run, past, gaze, _ = walker_run
    rotation, shift = np.array([[0.6, 0.8, 0], [-0.8, 0.6, 0], [0, 0, 1]]), np.array([7, -3, 0])
    moved = run.forecast(past @ rotation + shift, gaze @ rotation, samples=3, frames=30)
    still = run.forecast(past, gaze, samples=3, frames=30)
    assert_allclose(moved, still @ rotation + shift, atol=1e-3)


def test_unconditional_samples_ignore_gaze(walker_run):
    run, past, gaze, _ = walker_run
    a, b = (run.forecast(past, cue, samples=4, unconditioned=0.5) for cue in (gaze, -gaze))
    assert [np.allclose(x, y, atol=1e-6) for x, y in zip(a, b)] == [False, False, True, True]


def test_numpy_scalars_are_accepted_and_rng_state_is_restored(walker_run):
    run, past, gaze, _ = walker_run
    before = torch.get_rng_state()
    futures = run.forecast(past, gaze, np.int32(2), np.int64(1), frames=np.int64(5))
    assert np.array_equal(futures, run.forecast(past, gaze, samples=2, seed=1, frames=5))
    assert not np.allclose(futures, run.forecast(past, gaze, samples=2, seed=2, frames=5))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("frames", [16, 30])
def test_batched_forecast_matches_single_forecasts(any_run, frames):
    run = any_run[0]
    pasts, cues, _ = run.test_windows()[:3]
    options = dict(samples=2, temperature=0, frames=frames)  # without noise, one by one is the same
    one_by_one = [run.forecast(past, cue, **options) for past, cue in zip(pasts, cues)]
    assert_allclose(run.forecast(pasts, cues, **options), one_by_one, atol=1e-4)


def test_frames_truncates_or_rolls_out_continuously(any_run):
    run, past, cue, _ = any_run
    short, plain, long = (run.forecast(past, cue, samples=2, frames=n) for n in (5, None, 41))
    assert np.array_equal(short, plain[:, :5]) and np.array_equal(long[:, :8], plain[:, :8])
    assert long.shape[1] == 41
    assert np.abs(np.diff(long, axis=1)).max() < 3 * np.abs(np.diff(past, axis=0)).max()


# Known values -------------------------------------------------------------------------------------

PARTS = {
    "the last frames": np.s_[-3:],
    "a joint throughout": np.s_[:, 6],
    "a joint at the end": np.s_[-1, 6],
    "the root's way over the floor": np.s_[:, 0, :2],
    "everything": np.s_[:],
}


@pytest.mark.parametrize("part", PARTS)
def test_known_values_are_reproduced_exactly(walker_run, part):
    run, past, gaze, truth = walker_run
    known = np.full_like(truth, np.nan)
    known[PARTS[part]] = truth[PARTS[part]]
    for future in run.forecast(past, gaze, samples=3, known=known, unconditioned=0.3):
        assert_allclose(future[PARTS[part]], truth[PARTS[part]], atol=EXACT)


def test_known_ending_reduces_gap_error(walker_run):
    run, past, gaze, truth = walker_run
    known = np.full_like(truth, np.nan)
    known[-3:] = truth[-3:]
    free, led = (run.forecast(past, gaze, samples=8, known=given) for given in (None, known))
    assert np.abs(led - truth)[:, -4].mean() < 0.5 * np.abs(free - truth)[:, -4].mean()


def test_all_nan_known_equals_plain_forecast(walker_run):
    run, past, gaze, truth = walker_run
    futures = run.forecast(past, gaze, samples=3, known=(truth * np.nan)[::-1])  # any view
    assert_allclose(futures, run.forecast(past, gaze, samples=3), atol=EXACT)


def test_known_accepts_masked_array_and_refuses_wrong_units(walker_run):
    run, past, gaze, truth = walker_run
    known = np.full_like(truth, np.nan)
    known[-1] = truth[-1]
    masked = np.ma.array(np.nan_to_num(known), mask=np.isnan(known))
    assert_allclose(*(run.forecast(past, gaze, samples=2, known=k) for k in (masked, known)))
    for wrong in (known * 100, masked.data):
        with pytest.raises(InputError, match="check its units"):
            run.forecast(past, gaze, known=wrong)
    here = past[-1, 0] * [1, 1, 0]  # from where zeros are within reach
    with pytest.raises(InputError, match="pose of zeros"):
        run.forecast(past - here, gaze, known=np.where(np.isnan(known), np.nan, 0))


def test_known_values_beyond_horizon_and_per_window(walker_run):
    run = walker_run[0]
    pasts, cues, truths = run.test_windows()[:2]
    known = np.full((2, 35, *truths.shape[2:]), np.nan)
    known[0, 10], known[1, -1, 0] = truths[0, 10], truths[1, -1, 0]
    futures = run.forecast(pasts, cues, samples=2, known=known, frames=35)
    assert np.nanmax(np.abs(futures - known[:, None])) < EXACT


def test_sample_inpaints_around_frames_and_joints(gaze_run, walkers):
    path = next(walkers.glob("*/*.npz"))
    (clip,) = read_clips(path)
    keep = "--keep-last", 2, "--keep-joints", f"{clip.joints[6].upper()}, 9", "--samples", 2
    sample.main(make_argv(gaze_run, "--input", path, "--start", 5, "--out", "kept.npz", *keep))
    kept = (np.abs(np.load("kept.npz")["futures"] - clip.pose[13:29]) < EXACT).all(axis=(0, 3))
    assert kept[-2:].all() and kept[:, [6, 9]].all() and not kept[:-2, :6].any()


# Taking a forecast away ---------------------------------------------------------------------------


def test_saved_forecast_can_be_continued(gaze_run, gat_run):
    for directory in (gat_run, gaze_run):
        sample.main(make_argv(directory, "--out", "first.npz", "--samples", 2))
        sample.main(
            make_argv(directory, "--input", "first.npz", "--out", "second.npz", "--frames", 20)
        )
        first, second = dict(np.load("first.npz")), dict(np.load("second.npz"))
        assert np.array_equal(second["past"], first["futures"][0, -8:])
        assert second["futures"].shape[1] == 20 and second["fps"] == 30
    body = sample.load(gaze_run).body
    assert (tuple(second["joints"]), tuple(second["parents"])) == (body.names, body.parents)


def test_rooted_forecast_keeps_root_at_origin():
    for person in range(3):
        pose = write_recording(path := f"data/person {person}/take.npz", person, rate=60)["pose"]
        write_recording(path, person, rate=60, pose=pose - pose[:, :1], protocol="humaneva")
    directory = train.main(make_flags("data", "--val-fraction", 0, model="gazemodiff", steps=3))
    sample.main(make_argv(directory, "--out", "first.npz", "--samples", 2))
    sample.main(make_argv(directory, "--input", "first.npz", "--out", "second.npz", "--samples", 2))
    first, second = np.load("first.npz")["futures"], np.load("second.npz")
    assert not first[:, :, 0].any() and np.array_equal(second["past"], first[0, -8:])


def test_show_accepts_single_future(walker_run, monkeypatch):
    run, past, _, truth = walker_run
    monkeypatch.setattr("support.plotting.InlineAnimation", lambda *arrays, **_: arrays)
    assert np.array_equal(run.show(past, truth)[1], truth[None])
    with pytest.raises(InputError, match="show takes one past"):
        run.show(past[None], truth)


def test_learned_noise_is_used_for_matching_sample_count(data, capsys):
    directory = train.main(
        make_flags(data, "--starts", 50, "--val-fraction", 0, model="gazemodiff")
    )
    assert "from learned initial noise" in capsys.readouterr().out
    assert "learned" in read_metrics(directory)["sampled"]
    run, past, gaze, _ = load_with_window(directory)
    for options, is_random in (({}, False), ({"starts": False}, True), ({"samples": 49}, True)):
        a, b = (run.forecast(past, gaze, seed=seed, **options) for seed in (0, 1))
        assert np.array_equal(a, b) != is_random


# Refusals -----------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda past, cue: {"past": past[..., [0, 2, 1]]}, "is_z_up=True"),
        (lambda past, cue: {"past": past * 100}, "metres"),
        (lambda past, cue: {"past": past[:, :5]}, "5 joints"),
        (lambda past, cue: {"past": past[:3], "cue": cue[:3]}, "8 tracked frames"),
        (lambda past, cue: {"past": past * np.nan}, "8 tracked frames"),
        (lambda past, cue: {"past": "take.npz"}, "array of numbers"),
        (lambda past, cue: {"past": [past, past]}, "as many cues"),
        (lambda past, cue: {"cue": None}, "reads gaze"),
        (lambda past, cue: {"cue": cue[:, :2]}, "gaze has shape"),
        (lambda past, cue: {"known": past}, r"known has shape \(8, 18, 3\), not \(16, 18, 3\)"),
        (lambda past, cue: {"samples": 10**7}, "samples"),
        (lambda past, cue: {"samples": 10**4, "frames": 10**4}, "the limit is 2 GB"),
        (lambda past, cue: {"frames": 2.5}, "whole number"),
        (lambda past, cue: {"seed": -1}, "seed"),
        (lambda past, cue: {"polish": "False"}, "polish must be True or False"),
        (lambda past, cue: {"steps": 3}, "no option steps"),
    ],
)
def test_invalid_argument_gets_one_line(walker_run, change, cause):
    run, past, cue, _ = walker_run
    with pytest.raises(InputError, match=cause) as error:
        run.forecast(**{"past": past, "cue": cue} | change(past, cue))
    assert "\n" not in str(error.value) and "--" not in str(error.value)


def test_up_z_accepts_lying_body(walkers):
    write_clips(
        [replace(c, pose=(c.pose - c.pose[:, :1])[..., [0, 2, 1]]) for c in read_clips(walkers)],
        Path("side"),
    )
    run, past, cue, _ = load_with_window(train.main(make_flags("side", "--up", "z", model="pose")))
    assert np.array_equal(run.forecast(past, cue, is_z_up=True), run.forecast(past, cue))


def test_invalid_keep_flags_get_one_line(gaze_run, gat_run, walkers):
    cases = {
        "no joint 'tail', only .*left_hip": (gaze_run, "--keep-joints", "left_hip,tail"),
        "no joint": (gaze_run, "--keep-joints", ","),
        "only 16 frames are forecast": (gaze_run, "--keep-last", 17),
        "only 0 follow": (gaze_run, "--keep-last", 1, "--input", next(walkers.glob("*/*.npz"))),
        "need a model that inpaints": (gat_run, "--keep-last", 1),
    }
    for cause, arguments in cases.items():
        with pytest.raises(InputError, match=cause):
            sample.main(make_argv(*arguments, "--out", "kept.npz"))
    assert not list_names(Path())
    run, past, affect, truth = load_with_window(gat_run)
    with pytest.raises(InputError, match="need a model that inpaints"):
        run.forecast(past, affect, known=truth)
