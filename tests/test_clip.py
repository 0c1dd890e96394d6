"""The clip type, its file, and skeletons."""

import numpy as np
import pytest
from motions import make_linear_clip, read_clip, save_arrays
from numpy.testing import assert_array_equal

from sources.clip import Clip, write_clip
from sources.files import InputError
from sources.skeleton import AXES, LAYOUTS, find_hip_pair, get_mirror_order, get_up_rotation


def test_clip_round_trips_through_numpy(tmp_path):
    affect, joints = np.random.default_rng(0).random((100, 2)), ("hüfte", "b", "c")
    clip = make_linear_clip(fps=25, affect=affect, parents=(-1, 0, 1), joints=joints)
    clip.channel_names = {"affect": ("valence", "arousal")}
    write_clip(clip, tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz", allow_pickle=False) as saved:
        arrays = dict(saved)
    assert arrays["fps"] == 25 and np.array_equal(arrays["pose"], clip.pose)
    arrays["pose"] = np.asfortranarray(clip.pose.astype(">f8"))
    arrays["joints"] = np.char.encode(arrays["joints"], "utf-8")
    np.savez_compressed(tmp_path / "b.npz", **arrays)
    result = read_clip(tmp_path / "b.npz", fps=60)
    assert (result.fps, result.parents, result.joints) == (25, (-1, 0, 1), joints)
    assert np.array_equal(result.pose, clip.pose) and np.allclose(result.affect, affect)
    assert result.channel_names == clip.channel_names


def test_per_frame_arrays_are_kept_as_custom_cues(tmp_path):
    cues = {"pulse": np.arange(10), "goal_point": np.ones((10, 3)), "time": np.full(10, 1.7e15)}
    others = {"age": 30, "camera": np.eye(3), "rotations": np.ones((10, 3, 3)), "info": [{}] * 10}
    save_arrays(tmp_path / "a.npz", pose=make_linear_clip(10).pose, fps=30, **cues, **others)
    write_clip(read_clip(tmp_path / "a.npz")[2:5], tmp_path / "b.npz")
    clip = read_clip(tmp_path / "b.npz")
    assert (
        clip.list_cues() == list(cues)
        and not clip.has_values("gaze")
        and not clip.has_values("unknown")
    )
    assert_array_equal(clip.extras["pulse"], np.float32([[2], [3], [4]]), strict=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pose": None, "poses": np.ones((10, 72))}, "no 'pose', only .*poses.* not rotations"),
        ({"pose": np.zeros((10, 9))}, r"shape \(10, 9\)"),
        ({"pose": np.zeros((0, 3, 3))}, "shape"),
        ({"pose": 1.0}, "shape"),
        ({"pose": np.full((10, 3, 3), np.inf)}, "infinite"),
        ({"pose": np.full((10, 3, 3), "x")}, "not numbers"),
        ({"pose": np.array([{}])}, "pickle"),
        ({"fps": None}, "--fps"),
        ({"fps": np.nan}, "fps must be"),
        ({"gaze": np.ones((9, 3))}, r"gaze has shape \(9, 3\), not \(10, 3\)"),
        ({"affect": 1.0}, "affect has shape"),
        ({"affect": np.ones((10, 2)), "affect_names": ["a"]}, "affect_names must hold 2"),
        ({"goal_point": np.ones((10, 2))}, r"goal_point has shape \(10, 2\), not \(10, 3\)"),
        ({"parents": [1, 2, 0]}, "loop"),
        ({"parents": [-1, 0, 3]}, "parents must"),
        ({"joints": ["a"]}, "3 names"),
        ({"protocol": "other"}, "protocol"),
    ],
)
def test_invalid_clip_is_refused_with_file_and_cause(tmp_path, changes, cause):
    save_arrays(tmp_path / "a.npz", **{"pose": make_linear_clip(10).pose, "fps": 30} | changes)
    with pytest.raises(InputError, match=f"a.npz: .*{cause}"):
        read_clip(tmp_path / "a.npz")


def test_sides_come_from_names_or_geometry():
    names = ["pelvis", "LeftLeg", "Hand_R", "RightLeg", "Hand_L", "lfemur", "rfemur"]
    assert get_mirror_order(names) == [0, 3, 4, 1, 2, 6, 5]
    assert get_mirror_order(["pelvis", "skull", "left_hand"]) is get_mirror_order(None) is None
    poses = np.random.default_rng(0).normal(size=(200, 4, 3))
    poses[:, 3] = poses[:, 1] + [0.2, 0, 0]
    assert find_hip_pair(poses, None) == (1, 3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_a_symmetric_tree(layout):
    joints, parents = LAYOUTS[layout]
    Clip(np.ones((1, len(joints), 2)), 30, joints=joints, parents=parents)
    twins = get_mirror_order(joints)
    assert all(parents[twins[j]] == twins[parents[j]] for j in range(1, len(joints)))
    assert joints[parents[joints.index("left_ankle")]] == "left_knee"


@pytest.mark.parametrize("up", AXES)
def test_up_rotation_is_proper(up):
    assert (AXES[up] @ get_up_rotation(up)).tolist() == [0, 0, 1]
    assert np.linalg.det(get_up_rotation(up)) == 1
