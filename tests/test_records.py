"""What a run's record of its data guarantees: its split, unseen test clips, and matching input."""

import io
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from motions import get_walkers, list_labels, make_clip, make_clips, save_arrays
from numpy.testing import assert_allclose, assert_array_equal

from sources import loading
from sources.clip import NO_OPTIONS, Clip, ReadOptions, write_clip
from sources.files import InputError
from sources.loading import read_clips, write_clips
from sources.records import DataRecord
from sources.skeleton import get_mirror_order, get_up_rotation, measure_body_size
from sources.splits import make_splits, set_digests
from support.checkpoints import load_checkpoint

WINDOW = 5, 15
STORED_RUNS = Path(__file__).parent / "stored_runs"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_record(clips=(), data="data", options=NO_OPTIONS, parent=None, version=3):
    """Write the clips, and return their splits and a record that has been through a checkpoint."""
    for clip in clips:
        write_clip(clip, Path(data, f"{clip.label}.npz"))
    clips = parent.read_clips(data, options) if parent else read_clips(data, options)
    splits = make_splits(clips, *WINDOW, 0.15)
    checkpoint = DataRecord.from_splits(splits, data, parent).to_checkpoint()
    checkpoint["settings"] = {"data": data} | asdict(options)
    if version < 3:
        joints, coordinates = checkpoint.pop("statistics")["shape"]
        body = {"joints": joints, "coordinates": coordinates, "names": clips[0].joints}
        body |= {"size": measure_body_size(clips[0].pose), "cue_key": "affect", "cue_dim": 2}
        checkpoint["body"] = body | {"protocol": "standard", "parents": clips[0].parents}
    if version < 2:
        del checkpoint["readings"], checkpoint["inherited"]
        checkpoint["split"] = {k: [e[:3] for e in v] for k, v in checkpoint["split"].items()}
    torch.save(checkpoint, file := io.BytesIO())
    return splits, DataRecord.from_checkpoint(torch.load(io.BytesIO(file.getvalue())))


def load_test_names(record, data=None):
    return [clip.name for clip in record.load_test_clips(data, NO_OPTIONS, *WINDOW)]


# The recorded split


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(("subjects", "count"), [("abcd", 2), ([""], 5), ([""], 1), ("ab", 1)])
def test_split_is_restored_after_moves_and_additions(subjects, count, version):
    clips = make_clips(subjects, count, frame_count=900, fps=25)
    clips[0].pose[200:220] = clips[0].pose[620:640] = np.nan
    splits, record = create_record(clips, version=version)
    shutil.rmtree("data")
    with pytest.raises(InputError, match="no longer there"):
        load_test_names(record)
    write_clips([replace(c, subject="x", name=str(n)) for n, c in enumerate(clips[::-1])], "moved")
    assert load_test_names(record, "moved") == [clip.name for clip in splits.clips["test"]]
    write_clip(make_clip(50), "moved/new/a.npz")
    restored = record.restore_splits("moved", NO_OPTIONS, *WINDOW)
    for name, pieces in splits.clips.items():
        assert list_labels(restored.clips[name]) == list_labels(pieces)
        for actual, expected in zip(restored.clips[name], pieces):
            assert_array_equal(actual.pose, expected.pose)


@pytest.mark.parametrize("path", sorted(STORED_RUNS.glob("*/*/checkpoint.pt")))
def test_stored_run_keeps_its_split(path, monkeypatch):
    monkeypatch.chdir(STORED_RUNS / "format1")
    checkpoint = load_checkpoint(path.parent)
    record = DataRecord.from_checkpoint(checkpoint)
    splits = record.restore_splits(record.data, NO_OPTIONS, *WINDOW)
    for name, entries in checkpoint["split"].items():
        assert [(c.label, c.digest, len(c)) for c in splits.clips[name]] == [e[:3] for e in entries]


def test_edited_recording_is_refused_but_an_added_cue_is_not():
    first, *others = make_clips("abc", 1, extras={"pulse": np.ones(400)})
    _, record = create_record([first, *others])
    for changes, cause in (
        ({"pose": first.pose + 1e-3}, "gone or has changed"),
        ({"affect": first.affect[::-1]}, "other cues"),
        ({"extras": {"pulse": np.zeros(400)}}, "other cues"),
        ({"fps": 30.1}, "another rate"),
    ):
        write_clip(replace(first, **changes), "data/a/0.npz")
        with pytest.raises(InputError, match=f"data: the clip a/0 .*{cause}"):
            load_test_names(record)
    write_clip(first.replace_streams({"volume": np.ones((400, 1))}), "data/a/0.npz")
    assert load_test_names(record)


@pytest.mark.parametrize("version", [2, 3])
def test_computed_poses_may_differ_in_their_last_digit(monkeypatch, version):
    """The reader of a computed format is replaced by one that rounds as another CPU would."""
    transform = [lambda pose: pose]

    def read_computed(path, options):
        clip = make_clip(int(path.stem))
        return [clip.replace_streams({"pose": transform[0](clip.pose)})]

    monkeypatch.setattr("sources.amc.read_amc", read_computed)
    Path("data").mkdir()
    for seed in range(4):
        Path(f"data/{seed}.amc").touch()
    _, record = create_record(version=version)
    expected = load_test_names(record)
    transform[0] = lambda pose: np.nextafter(pose, np.float32(9))
    assert load_test_names(record) == load_test_names(record, "data") == expected
    transform[0] = lambda pose: 1.02 * pose
    with pytest.raises(InputError, match="has changed"):
        load_test_names(record)


def test_copy_that_crossed_a_format_1_split_is_not_scored():
    train, fresh = make_clip(0, split="train"), make_clip(1, split="test")
    clips = [train, fresh, Clip(train.pose * [-1, 1, 1], 30, split="test", name="copy")]
    _, record = create_record(clips, version=1)
    set_digests(clips)
    entries = [(clip.label, clip.digest, len(clip)) for clip in clips]
    record.split = {"train": entries[:1], "val": [], "test": entries[1:]}
    assert load_test_names(record) == ["1"]
    record.split["test"] = entries[2:]
    with pytest.raises(InputError, match="trained on every clip"):
        load_test_names(record)


# Other data


def load_unseen_names(record, clips):
    shutil.rmtree("other", ignore_errors=True)
    write_clips([replace(clip, split=clip.split or "test") for clip in clips], "other")
    return load_test_names(record, "other")


@pytest.mark.parametrize("has_training_data", [True, False])
def test_lineage_is_not_scored_on_its_motions_or_subjects(has_training_data, capsys):
    first, second = make_clips(["ana"], 2, split="train"), make_clips(["bo"], 2, 2, split="train")
    _, parent = create_record([*first, make_clip(9, split="test")], "first")
    _, child = create_record([*second, make_clip(9, split="test")], "second", parent=parent)
    for data in () if has_training_data else ("first", "second"):
        shutil.rmtree(data)
    others = [
        Clip(first[0].pose[60:200] * [-1, 1, 1], 30, subject="x", name="trimmed"),
        replace(second[1], split=None, subject="y", name="exact"),
        make_clip(20, subject="ANA"),
        make_clip(21, subject="cy"),
    ]
    assert load_unseen_names(parent, others) == ["21", "exact"]
    assert load_unseen_names(child, others) == ["21"]
    assert "left out 3 test clips" in capsys.readouterr().out


def test_retimed_root_centred_copy_is_not_scored():
    _, record = create_record([*make_clips("ab", 1, split="train"), make_clip(9, split="test")])
    pose = make_clip(0, 500, fps=37.5).pose
    copy = Clip(pose - pose[:, :1] * [1, 1, 0], 30, subject="x", name="copy")
    assert load_unseen_names(record, [copy, make_clip(21, subject="y")]) == ["21"]


def test_generic_and_shared_subject_names_are_scored():
    learned = make_clips(["clips", "S1"], 1, split="train")
    _, record = create_record([*learned, make_clip(9, split="test")])
    others = [make_clip(20, subject="clips"), make_clip(21, subject="S1")]
    assert load_unseen_names(record, others) == ["20"]
    assert load_unseen_names(record, [others[1], learned[1]]) == ["21"]


@pytest.mark.parametrize("layout", ["test/{}/new", "test/june/{}/new", "{}/new"])
def test_new_clip_of_a_training_subject_is_not_scored(layout):
    splits, record = create_record(make_clips("abcd", 1))
    write_clip(make_clip(50), f"later/{layout.format(splits.clips['train'][0].subject)}.npz")
    with pytest.raises(InputError, match="trained on every clip or subject"):
        load_test_names(record, "later")


def test_edited_recording_of_a_time_split_is_not_scored():
    _, record = create_record([make_clip(0)])
    write_clip(make_clip(0, 200), "data/0.npz")  # its new ending was trained on
    with pytest.raises(InputError, match="trained on every clip"):
        load_test_names(record, "data")


# Comparison with the training statistics


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda pose: pose[:, :4], "4 joints in 3D"),
        (lambda pose: pose * 100, "body size"),
        (lambda pose: pose / 2.54, "body size"),
        (lambda pose: pose - [0, 0, 0.9], "floor"),
        (lambda pose: pose + np.float32([0, 0, 0.5]), "floor"),
        (lambda pose: pose * [1, -1, 1], "mirrored"),
        (lambda pose: pose[..., [1, 0, 2]], "mirrored"),
        (lambda pose: pose @ get_up_rotation("y").T, "on its side"),
    ],
)
def test_input_unlike_the_training_data_is_refused(transform, cause, version):
    *clips, new = get_walkers()
    _, record = create_record(clips, version=version)
    save_arrays("new.npz", pose=transform(new.pose), fps=30)
    with pytest.raises(InputError, match=f"new.npz: .*{cause}"):
        record.read_clips("new.npz")
    with pytest.raises(InputError, match=f"forecast: .*{cause}") as error:
        record.prepare_window(transform(new.pose[:15]), None, None, 15, False)
    assert "--" not in str(error.value)


def test_valid_input_and_stated_floor_are_accepted():
    *clips, new = get_walkers()
    _, record = create_record(clips)
    mirrored = new.pose[:, get_mirror_order(new.joints)] * np.float32([-1, 1, 1])
    for start in range(0, 220, 5):
        for pose in (new.pose, mirrored, 0.6 * new.pose):
            past, cue = record.prepare_window(pose[start:][:20], new.gaze[:20], "gaze", 15, False)
            assert_array_equal(past, pose[start + 5 : start + 20])
            assert_array_equal(cue, new.gaze[5:20])
    save_arrays("new.npz", pose=new.pose - [0, 0, 0.9], fps=30)
    (clip,) = record.read_clips("new.npz", ReadOptions(floor=-0.9))
    assert_allclose(clip.pose, new.pose, atol=1e-6)


def test_window_gaps_are_filled_and_jumps_refused():
    _, record = create_record(make_clips("abc", 1))
    pose = make_clip(0, 20).pose
    pose[18] = 0
    assert_array_equal(record.prepare_window(pose, None, None, 5, False)[0][3], pose[17])
    for invalid, cause in (pose[:4], "5 tracked"), (pose + np.nan, "5 tracked"), (pose[0], "shape"):
        with pytest.raises(InputError, match=cause):
            record.prepare_window(invalid, None, None, 5, False)
    pose[19, :, 0] += 1
    with pytest.raises(InputError, match="jumps"):
        record.prepare_window(pose, None, None, 5, False)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_run_on_mixed_sizes_accepts_its_training_data(version):
    clips = make_clips("abcde", 1)
    clips[2].pose /= 5
    _, record = create_record(clips, version=version)
    assert len(record.read_clips("data")) == 5 and load_test_names(record, "data")


@pytest.mark.parametrize("trained", ["logits", "probabilities", "percent"])
def test_cue_must_match_in_width_names_and_range(trained):
    logits = np.random.default_rng(0).normal(0, 2, (400, 4))
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    cues = {"logits": logits, "probabilities": probabilities, "percent": 100 * probabilities}
    names = {"affect": tuple("abcd")}
    _, record = create_record(make_clips("abc", 1, affect=cues[trained], channel_names=names))

    def check_cue(values, names=None):
        channel_names = {"affect": tuple(names)} if names else {}
        clip = make_clip(9, len(values), affect=values, channel_names=channel_names)
        record.check_cue([clip], "affect", "affect")

    check_cue(cues[trained][:5], "ABCD")
    check_cue(cues[trained] * np.nan)
    with pytest.raises(InputError, match="ranges from"):
        check_cue(logits if trained == "probabilities" else probabilities)
    with pytest.raises(InputError, match="b,a,c,d, but the run reads a,b,c,d"):
        check_cue(cues[trained], "bacd")
    with pytest.raises(InputError, match="width 3"):
        check_cue(cues[trained][:, :3])


@pytest.mark.parametrize("factor", [100, 1000])
def test_point_cue_in_another_unit_is_refused(factor):
    clips = make_clips("abcd", 1)
    for clip in clips:
        clip.extras = {"cup_point": clip.pose[:, 2] + np.float32([1, 0, 0])}
    *clips, new = clips
    _, record = create_record(clips)
    cup, shift = new.extras["cup_point"], np.float32([500, 0, 0])  # the origin is arbitrary
    record.prepare_window(new.pose + shift, cup + shift, "cup_point", 5, False)
    record.prepare_window(new.pose, cup * np.nan, "cup_point", 5, False)
    with pytest.raises(InputError, match="forecast: its cup_point's distance from the root"):
        record.prepare_window(new.pose, cup * factor, "cup_point", 5, False)
    with pytest.raises(InputError, match="cup_point's distance from the root"):
        record.check_cue([new.replace_streams({"cup_point": cup * factor})], *["cup_point"] * 2)


# Remembered options


@pytest.mark.parametrize("version", [1, 2, 3])
def test_options_are_remembered_for_their_format(version):
    for clip in (clips := make_clips("abc", 1)):
        save_arrays(f"data/{clip.label}.npz", pose=clip.pose * 100)
    _, record = create_record(options=ReadOptions(scale=0.01, fps=60), version=version)
    np.save("new.npy", make_clip(9).pose * 100)
    (clip,) = record.read_clips("new.npy")
    assert clip.fps == 60 and np.allclose(clip.pose, make_clip(9).pose, atol=1e-6)
    save_arrays("metres.npz", pose=clips[0].pose + 0.1)
    with pytest.raises(InputError, match="--scale"):
        record.read_clips("metres.npz")
    assert record.read_clips("metres.npz", ReadOptions(scale=1))[0].options.scale == 1


def test_legacy_run_on_an_inferred_confidence_keeps_that_meaning():
    for clip in make_clips("abcd", 1):
        pose = np.dstack([clip.pose[..., :2], np.full((400, 5), 0.9)])
        save_arrays(
            f"{'new' if clip.subject == 'd' else 'data'}/{clip.label}.npz", pose=pose, fps=30
        )
    _, record = create_record(options=ReadOptions(image_size=(1, 1)), version=2)
    record.readings = {"npz": NO_OPTIONS}  # format 2 needed no flag
    assert load_test_names(record) and record.read_clips("new")[0].has_values("visibility")


def test_pixels_of_a_larger_image_need_image_size():
    for clip in make_clips("abc", 1):
        save_arrays(f"data/{clip.label}.npz", pose=clip.pose[..., :2] * 500, fps=30)
    _, record = create_record(options=ReadOptions(image_size=(500, 500)))
    save_arrays("large.npz", pose=make_clip(9).pose[..., :2] * 1000, fps=30)
    with pytest.raises(InputError, match="outside the run's image"):
        record.read_clips("large.npz")
    (clip,) = record.read_clips("large.npz", ReadOptions(image_size=(1000, 1000)))
    assert_allclose(clip.pose, make_clip(9).pose[..., :2], atol=1e-6)


def test_simulated_clips_are_not_searched_for_copies(monkeypatch):
    monkeypatch.setattr(loading, "import_function", lambda name: lambda strength: get_walkers())
    monkeypatch.setattr("sources.splits.group_copies", None)
    splits = make_splits(read_clips("simulated-walkers"), *WINDOW, 0.15)
    record = DataRecord.from_splits(splits, "simulated-walkers")
    assert load_test_names(record) == [clip.name for clip in splits.clips["test"]]
