"""From files and directories to clips, and back."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from motions import list_labels, save_arrays
from numpy.testing import assert_allclose

from sources.clip import ReadOptions
from sources.files import InputError
from sources.loading import get_data_name, read_clips, write_clips

POSE = np.tile(np.linspace([0.1, 0.2, 1], [0.2, 0.1, 1.6], 3), (5, 1, 1))


def save_clip(path, **arrays):
    return save_arrays(path, **{"pose": POSE, "fps": 30} | arrays)


def test_directories_state_splits_and_subjects(tmp_path):
    for name in ("Train/zoë b/day 1/a.npz", "validation/al/b.NPZ", "test/c.npz"):
        save_clip(tmp_path / name)
    for name in ("test/._c.npz", ".old/d.npz"):
        save_clip(tmp_path / name)
    assert [(clip.split, clip.subject, clip.name) for clip in read_clips(str(tmp_path))] == [
        ("test", "", "c"),
        ("train", "zoë b", "day 1/a"),
        ("val", "al", "b"),
    ]


@pytest.mark.parametrize(
    "labels",
    [
        {"cmu/train/al/a": "train/al/a", "cmu/test/bo/b": "test/bo/b"},
        {"x/y/Training/a": "train/a", "x/y/testing/b": "test/b", "x/y/val_set/c": "val/c"},
        {"cmu_train/al/a": "train/al/a", "cmu_test/bo/b": "test/bo/b"},
        {"al/train/a": "train/al/a", "al/test/a": "test/al/a", "bo/train/a": "train/bo/a"},
        {"one/train/al/a": "train/al/one/a", "two/test/bo/a": "test/bo/two/a"},
        {"test/al/training/a": "test/al/training/a", "train/bo/b": "train/bo/b"},
        {"al/training/a": "al/training/a", "bo/balance_test/b": "bo/balance_test/b"},
        {"training/a": "training/a", "bo/b": "bo/b", "cy/c": "cy/c"},
        {"x/cmu/al/a": "al/a", "x/cmu/bo/b": "bo/b"},
        {"test/june/al/a": "test/al/a", "test/june/bo/b": "test/bo/b"},
        {"train/al/may/a": "train/al/may/a", "test/al/june/b": "test/al/june/b"},
        {"train-video/a": "train-video/a", "test-video/b": "test-video/b"},
        {"train/a": "train/a", "test_seen/b": "test/b", "test_unseen/c": "test/c"},
        {"train1/a": "train/a", "train2/b": "train/b", "test/c": "test/c"},
        *(
            {f"{train}/al/a": "train/al/a", f"{test}/bo/b": "test/bo/b"}
            for train, test in zip(
                (
                    "01_train",
                    "train_80",
                    "cmuTrain",
                    "train",
                    "training",
                    "trainval",
                    "train_clips",
                ),
                ("02_test", "test_20", "cmuTest", "tests", "evaluation", "test", "test"),
            )
        ),
    ],
)
def test_split_directories_count_at_any_depth(tmp_path, labels):
    for name in labels:
        save_clip(tmp_path / f"{name}.npz")
    actual = {Path(clip.source): clip.label for clip in read_clips(tmp_path)}
    assert actual == {tmp_path / f"{name}.npz": label for name, label in labels.items()}


def test_linked_directory_is_read_once(tmp_path):
    save_clip(tmp_path / "zoe" / "a.npz")
    (tmp_path / "latest").symlink_to(tmp_path / "zoe", target_is_directory=True)
    (tmp_path / "zoe" / "up").symlink_to(tmp_path, target_is_directory=True)
    assert list_labels(read_clips(tmp_path)) == ["zoe/a"]


def test_unrelated_file_is_skipped_unless_it_may_be_a_broken_recording(tmp_path):
    save_clip(tmp_path / "a.npz", protocol="standard")
    (tmp_path / "index.csv").write_text("name,age\nal,30\n", encoding="utf-8")
    (clip,) = read_clips(tmp_path, ReadOptions(scale=2))
    assert "index.csv" in clip.notes[0] and np.allclose(clip.pose, 2 * POSE)
    np.savez(tmp_path / "b.npz", poses=POSE)
    with pytest.raises(InputError, match=r"b.npz: .*no 'pose'.*move it"):
        read_clips(tmp_path)


def test_outputs_in_a_data_directory_are_ignored(tmp_path):
    save_clip(tmp_path / "a.npz")
    np.savez(tmp_path / "next.npz", past=POSE, futures=POSE[None], fps=30)
    for encoding in ("utf-8", "utf-8-sig"):
        (tmp_path / f"{encoding}.csv").write_text('"data","method","ade"\n', encoding=encoding)
    (clip,) = read_clips(tmp_path)
    assert clip.name == "a" and not clip.notes


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pose": POSE[:, :2]}, "joints"),
        ({"parents": [-1, 0, 0]}, "parents"),
        ({"affect": np.ones((5, 7))}, "affect width"),
        ({"affect": np.ones((5, 2)), "affect_names": ["valence", "arousal"]}, "affect_names"),
    ],
)
def test_mixed_metadata_are_refused(tmp_path, changes, cause):
    affect = {"affect": np.ones((5, 2)), "affect_names": ["happy", "sad"]}
    save_clip(tmp_path / "a.npz", parents=[-1, 0, 1], **affect)
    save_clip(tmp_path / "b.npz", **changes)
    with pytest.raises(InputError, match=f"b.npz and .*a.npz differ in .*{cause}"):
        read_clips(tmp_path)


def test_missing_data_are_refused(tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"hello")
    for data, cause in {
        tmp_path: "no recordings",
        tmp_path / "missing": "no such file",
        tmp_path / "notes.txt": "unknown format",
        "": "path is empty",
        "simulated-walkers:much": "strength",
    }.items():
        with pytest.raises(InputError, match=cause):
            read_clips(data)


def test_write_clips_replaces_nothing(tmp_path):
    (clip,) = read_clips(save_clip(tmp_path / "in" / "a.npz"))
    with pytest.raises(InputError, match="not an empty directory"):
        write_clips([clip], tmp_path / "in")
    with pytest.raises(InputError, match="not unique"):
        write_clips([clip, clip], tmp_path / "out")
    clip.name = "../a"
    with pytest.raises(InputError, match="not valid"):
        write_clips([clip], tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_written_simulated_clips_are_named_simulated(tmp_path):
    save_clip(tmp_path / "real" / "ana" / "take.npz")
    (tmp_path / "copy").mkdir()
    write_clips(read_clips(tmp_path / "real"), tmp_path / "copy", is_simulated=True)
    names = [get_data_name(tmp_path / path) for path in ("real", "copy", "copy/ana", "a\nb")]
    assert names == ["real", "copy (simulated)", "ana (simulated)", "a?b"]


def test_converted_clips_beside_raw_files_are_not_converted_again(tmp_path):
    save_clip(tmp_path / "a.npz", pose=100 * POSE)
    write_clips(read_clips(tmp_path, ReadOptions(scale=0.01)), tmp_path / "clips")
    for clip in read_clips(tmp_path, ReadOptions(scale=0.01)):
        assert_allclose(clip.pose, POSE, atol=1e-6)


def test_readers_are_imported_lazily():
    code = "import sys, sources.records; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert not {b"sources.bvh", b"sources.landmarks", b"torch"} & set(modules.split())
