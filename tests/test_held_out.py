"""A run is used only on recordings that fit it, read as its own were, and scored on unseen ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    get_scored_pasts,
    interrupt_training,
    list_names,
    make_argv,
    make_flags,
    read_metrics,
    write_recording,
    write_subjects,
)

import evaluate
import sample
import train
from sources.files import InputError
from support.checkpoints import load_checkpoint
from support.reporting import group_by_seed

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def get_first_subject(run, split):
    return load_checkpoint(run)["split"][split][0][0].split("/")[0]


# What is scored -----------------------------------------------------------------------------------


def test_learned_clips_are_never_scored(capsys):
    run = train.main(make_flags(write_subjects("data")))
    values = get_scored_pasts(run)
    assert len(values) == len(range(0, 90 - 24, 15))
    write_subjects("data", range(3, 20))
    assert get_scored_pasts(run) == values

    write_recording("mixed/test/new/take.npz", 50)
    fresh = get_scored_pasts(run, "--data", "mixed")
    shutil.copytree(Path("data", get_first_subject(run, "train")), "mixed/test/renamed")
    shutil.copytree(Path("data", get_first_subject(run, "val")), "mixed/val/known")
    write_recording("mixed/test/known/later.npz", 51)
    assert get_scored_pasts(run, "--data", "mixed") == fresh
    assert "left out 2 test clips" in capsys.readouterr().out

    Path("data").rename("moved")
    with pytest.raises(InputError, match="no longer there"):
        get_scored_pasts(run)


@pytest.mark.parametrize("layout", ["test/{}", "test/june/{}", "{}", "{}/new.npz"])
def test_new_clips_of_training_subject_are_not_scored(gat_run, layout):
    path = Path("later", layout.format(get_first_subject(gat_run, "train").title()))
    write_recording(path if path.suffix else path / "new.npz", 50, frames=300)
    with pytest.raises(InputError, match="was trained on every clip or subject"):
        get_scored_pasts(gat_run, "--data", "later" if "test" in layout else path)


def test_edited_time_split_is_refused():
    write_recording("take.npz", 0, frames=300)
    run = train.main(make_flags("take.npz"))
    assert get_scored_pasts(run) == get_scored_pasts(
        run, "--data", shutil.copy("take.npz", "copy.npz")
    )
    write_recording("take.npz", 0, frames=150)  # its new ending was trained on
    with pytest.raises(InputError, match="has changed"):
        get_scored_pasts(run)
    with pytest.raises(InputError, match="was trained on every clip"):
        get_scored_pasts(run, "--data", "take.npz")


def test_test_split_without_cue_is_refused(gat_run, capsys):
    write_subjects("data/train")
    write_recording("data/test/new/take.npz", 50, affect=None, gaze=None)
    write_recording("data/test/new/too short to score.npz", 51, frames=24)
    with pytest.raises(InputError, match=r"no affect|windows have affect"):
        train.main(make_flags("data"))
    assert not list(Path().glob("runs/*"))
    with pytest.raises(InputError, match=r"affect.*--cue none"):
        get_scored_pasts(gat_run, "--data", "data")
    get_scored_pasts(gat_run, "--data", "data", "--cue", "none")
    assert "(no cue)" in capsys.readouterr().out


def test_seeds_with_different_temperatures_are_grouped(gaze_run):
    runs = {name: sample.load(gaze_run) for name in "ab"}
    runs["b"].settings.seed += 1
    runs["b"].config["temperature"] += 0.25
    assert group_by_seed(runs) == [["a", "b"]]


def test_comparison_requires_same_windows(data, gat_run, gaze_run, capsys):
    evaluate.main(make_argv(gat_run, train.main(make_flags(data, model="pose"))))
    assert "--model: gat | pose" in capsys.readouterr().out
    for other in (gaze_run, train.main(make_flags(data, "--horizon", 15))):
        with pytest.raises(InputError, match="different"):
            evaluate.main(make_argv(gat_run, other))


# What is read -------------------------------------------------------------------------------------


def test_input_observes_requested_frames(gat_run):
    arrays = write_recording("fast.npz", 9, frames=100, rate=120)
    for extra, frames in (([], slice(71, 100, 4)), (["--start", "5"], slice(5, 34, 4))):
        sample.main(make_argv(gat_run, "--input", "fast.npz", "--out", "next.npz", *extra))
        futures = sample.load(gat_run).forecast(arrays["pose"][frames], arrays["affect"][frames])
        with np.load("next.npz") as saved:
            np.testing.assert_allclose(saved["past"], arrays["pose"][frames], atol=1e-6)
            np.testing.assert_allclose(saved["futures"], futures, atol=1e-6)
    with pytest.raises(InputError, match="--start can be 0 to 71"):
        sample.main(make_argv(gat_run, "--input", "fast.npz", "--start", "72"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pose": np.ones((90, 4, 3))}, "4 joints in 3D"),
        ({"pose": np.ones((90, 1, 1)) * np.eye(3) * 100}, "metres"),
        ({"pose": np.full((90, 3, 3), np.nan)}, "needs 8 tracked frames"),
        ({"affect": np.ones((90, 8))}, "width 8"),
        ({"affect": np.full((90, 4), np.nan)}, "no affect.*--cue none"),
    ],
)
def test_mismatched_input_is_refused(gat_run, changes, cause):
    write_recording("odd.npz", 0, **changes)
    with pytest.raises(InputError, match=f"odd.npz: .*{cause}"):
        sample.main(make_argv(gat_run, "--input", "odd.npz", "--out", "next.npz"))
    assert list_names(".") == {"odd.npz"}


def test_moved_data_use_stored_read_options():
    for person in range(3):  # in half metres, with y down and no rate
        path = f"data/person {person}/take.npz"
        metres = write_recording(path, person, frames=180, rate=60)["pose"]
        stored = 2 * metres[..., [0, 2, 1]] * [1, -1, 1]
        write_recording(path, person, frames=180, pose=stored, fps=None, gaze=None)
    run = train.main(make_flags("data", "--scale", 0.5, "--fps", 60, "--up", "-y"))
    values = get_scored_pasts(run)
    Path("data").rename("moved")
    assert get_scored_pasts(run, "--data", "moved") == values

    sample.main(
        make_argv(run, "--input", "moved/person 2/take.npz", "--start", 0, "--out", "a.npz")
    )
    np.testing.assert_allclose(np.load("a.npz")["past"][..., 2], metres[:16:2, :, 2], atol=1e-6)
    sample.main(
        make_argv(run, "--input", "a.npz", "--start", 0, "--out", "b.npz")
    )  # not scaled twice
    np.testing.assert_allclose(np.load("b.npz")["past"], np.load("a.npz")["past"])


# --init -------------------------------------------------------------------------------------------


def make_init_flags(run, data, *extra):
    return make_argv("--init", run, "--data", data, "--steps", 1, "--test-windows", 1, *extra)


@pytest.mark.parametrize("model", ["gat", "gazemodiff"])
def test_init_copies_weights_and_normalization(data, model):
    first = train.main(make_flags(data, "--val-fraction", 0, model=model, steps=2))
    interrupt_training(
        make_init_flags(first, write_subjects("mine", range(10, 13)), "--out", "second")
    )
    before, after = sample.load(first), sample.load("second")
    torch.testing.assert_close(after.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    train.main(["--resume", "--out", "second"])
    assert read_metrics("second")["windows"] == 1
    with pytest.raises(InputError, match="--init: that run has --horizon 16"):
        train.main(make_init_flags(first, "mine", "--horizon", 20))


def test_init_inherits_flags_and_selects_cue(data):
    first = train.main(make_flags(data, "--no-polish", "--val-fraction", 0, model="gazemodiff"))
    mine = write_subjects("mine", range(10, 13), gaze=None, head=np.tile([1.0, 0, 0], (90, 1)))
    run = sample.load(train.main(make_init_flags(first, mine, "--val-fraction", 0)))
    assert not run.settings.polish and not run.model.options["polish"]
    assert run.body.cue_key == "head" and (run.test_windows()[:1].cue[..., 0] == 1).all()


def test_ancestor_training_clips_are_never_scored(data, gat_run):
    write_subjects("mine/train", range(10, 13))
    write_recording("mine/test/new/take.npz", 50)
    fresh = get_scored_pasts(gat_run, "--data", "mine")
    shutil.copytree(data / get_first_subject(gat_run, "train"), "mine/test/renamed")
    interrupt_training(make_init_flags(gat_run, "mine", "--out", "second"))
    train.main(["--resume", "--out", "second"])
    assert get_scored_pasts("second") == get_scored_pasts("second", "--data", "mine") == fresh

    third = train.main(make_init_flags("second", write_subjects("extra", range(20, 23))))
    shutil.copytree("mine/train/person 10", "mine/test/of the second run")
    assert get_scored_pasts(third, "--data", "mine") == fresh
    shutil.rmtree("mine/test/new")
    with pytest.raises(InputError, match="was trained on every clip"):
        train.main(make_init_flags(third, "mine"))


def test_mostly_missing_cue_is_refused(gat_run):
    write_subjects("other/test", range(30, 41), affect=np.full((90, 4), np.nan))
    write_recording("other/test/last/take.npz", 42)
    with pytest.raises(InputError, match="only 8% of the test windows have affect"):
        get_scored_pasts(gat_run, "--data", "other")


def test_input_window_without_cue_is_refused(gat_run, capsys):
    affect = write_recording("take.npz", 7)["affect"]
    affect[60:] = np.nan
    write_recording("take.npz", 7, affect=affect)
    argv = make_argv(gat_run, "--input", "take.npz", "--out", "next.npz")
    with pytest.raises(InputError, match="observed frames have no affect"):
        sample.main(argv)
    sample.main([*argv, "--cue", "none"])
    assert "from the pose alone" in capsys.readouterr().out
