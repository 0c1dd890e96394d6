"""Generated files in GazeMotion's layout."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sources.files import InputError
from sources.loading import read_clips
from sources.skeleton import get_mirror_order

MOGAZE, GIMO = (np.random.default_rng(0).normal(size=(5, width)) for width in (63, 69))
GAZE, HEAD = np.tile([0, 0.6, 0.8], (5, 1)), np.tile([0.8, 0, 0.6], (5, 1))


def read_gazemotion(path):
    (clip,) = read_clips(path, readings={})  # unchecked: the poses are random numbers
    return clip


def save_sequence(stem, pose_xyz, gaze=GAZE, head=HEAD):
    stem.parent.mkdir(exist_ok=True)
    for kind, values in {"pose_xyz": pose_xyz, "gaze": gaze, "head": head}.items():
        if values is not None:
            np.save(f"{stem}_{kind}.npy", values)
    return stem.with_name(f"{stem.name}_pose_xyz.npy")


def test_mogaze_is_already_z_up(tmp_path):
    clip = read_gazemotion(save_sequence(tmp_path / "p6_2" / "pick_001", MOGAZE, gaze=2 * GAZE))
    assert_allclose(clip.pose, MOGAZE.reshape(5, 21, 3), atol=1e-6)
    assert_allclose([clip.gaze, clip.head], [GAZE, HEAD], atol=1e-6)
    assert (clip.fps, clip.subject, clip.name, clip.split) == (30, "p6", "p6_2_pick_001", "train")


def test_mogaze_has_the_papers_split(tmp_path):
    splits = {
        "p1_1": "train",
        "p5_1": "train",
        "p7_1": "test",
        "p7_3": "test",
        "p7_2": None,
        "mine": None,
    }
    for directory, split in splits.items():
        assert (
            read_gazemotion(save_sequence(tmp_path / directory / "place_002", MOGAZE)).split
            == split
        )


def test_gimo_is_turned_z_up_with_its_directions(tmp_path):
    clip = read_gazemotion(
        save_sequence(tmp_path / "test" / "seminar_room0_0219_2022-02-18-223709_40", GIMO)
    )
    x, y, z = GIMO[3, 6:9]
    assert_allclose(clip.pose[3, 2], [x, -z, y], atol=1e-6)
    assert_allclose([clip.gaze[0], clip.head[0]], [[0, -0.8, 0.6], [0.8, -0.6, 0]], atol=1e-6)
    assert (clip.subject, clip.split) == ("2022-02-18", "test")
    assert "names no subjects" in clip.notes[0] and clip.protocol == "gazemotion"


@pytest.mark.parametrize("lost", [[], [3, 90, 171], [*range(20, 60), 150], [*range(5, 200)]])
@pytest.mark.parametrize("speed", [0.02, 0])
def test_gimos_mean_filled_gaze_is_lost(tmp_path, lost, speed):
    rng = np.random.default_rng(0)
    pose = GIMO[0].reshape(23, 3) + speed * rng.normal(size=(200, 1, 3)).cumsum(axis=0)
    points = 3 + 0.03 * rng.normal(size=(200, 3)).cumsum(axis=0)
    points[lost] = np.delete(points, lost, axis=0).mean(axis=0)
    gaze = points - pose[:, 15]
    clip = read_gazemotion(save_sequence(tmp_path / "take", pose.reshape(200, 69), gaze, gaze))
    assert np.flatnonzero(np.isnan(clip.gaze).any(axis=1)).tolist() == lost


def test_directory_is_read_without_its_other_arrays(tmp_path):
    save_sequence(tmp_path / "p1_1" / "pick_001", MOGAZE)
    np.save(tmp_path / "p1_1" / "pick_001_objects.npy", np.zeros((5, 8, 3)))
    (clip,) = read_clips(tmp_path, readings={})
    assert (clip.label, clip.kind) == ("train/p1/p1_1_pick_001", "gazemotion")


def test_gimo_without_a_date_is_grouped_by_scene(tmp_path):
    clip = read_gazemotion(save_sequence(tmp_path / "train" / "middle_hall_take1_40", GIMO))
    assert (clip.subject, clip.split) == ("middle_hall", "train")


@pytest.mark.parametrize("pose", [MOGAZE, GIMO])
def test_names_and_parents_are_symmetric(tmp_path, pose):
    clip = read_gazemotion(save_sequence(tmp_path / "take", pose))
    twins, parents = np.array(get_mirror_order(clip.joints)), np.array(clip.parents)
    assert (twins > np.arange(len(twins))).sum() == 8
    assert np.array_equal(parents[twins][1:], twins[parents][1:])
    assert clip.joints[parents[clip.joints.index("left_wrist")]] == "left_elbow"


def test_rows_of_zeros_are_lost_frames(tmp_path):
    pose, gaze = GIMO.copy(), GAZE.copy()
    pose[1] = gaze[3] = 0
    clip = read_gazemotion(save_sequence(tmp_path / "take", pose, gaze))
    assert np.isnan(clip.pose).any(axis=(1, 2)).tolist() == [False, True, False, False, False]
    assert np.isnan(clip.gaze).any(axis=1).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pose_xyz": GIMO[:, :66]}, "pose_xyz.npy: .*expected rows of 63 or 69"),
        ({"pose_xyz": GIMO[:0]}, "pose_xyz.npy: .*expected rows"),
        ({"pose_xyz": GIMO.ravel()}, "pose_xyz.npy: .*expected rows"),
        ({"pose_xyz": GIMO.astype(str)}, "pose_xyz.npy: .*expected rows"),
        ({"pose_xyz": GIMO.astype(object)}, "pose_xyz.npy: .*holds a pickle"),
        ({"gaze": None}, "gaze.npy: cannot be read"),
        ({"pose_xyz": GIMO * 1e9}, "pose_xyz.npy: pose holds infinite"),
        ({"head": HEAD[:4]}, "pose_xyz.npy: has 5 frames, gaze 5 and head 4"),
    ],
)
def test_bad_files_are_refused_by_name(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        read_gazemotion(save_sequence(tmp_path / "take", **{"pose_xyz": GIMO} | arrays))


def test_truncated_file_is_refused(tmp_path):
    path = save_sequence(tmp_path / "take", MOGAZE)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="truncated"):
        read_gazemotion(path)
