"""Skeletons: the known layouts, and what is measured on a body (sides, hips, feet, size, axes).

Axes: T frames, J joints, C coordinates.
"""

import re
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy import ndarray

MIN_LEG_LENGTH, MAX_BED_HEIGHT = 0.4, 1.0  # metres
MIN_BODY_JOINTS = 8  # fewer are tracked devices, such as a headset, and have no anatomy to check
AXES = dict(zip(("x", "y", "z", "-x", "-y", "-z"), np.vstack([np.eye(3), -np.eye(3)])))


def interleave_sides(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in ("left", "right")]


def concatenate_sides(*parts: str) -> list[str]:
    return [f"{side}_{part}" for side in ("left", "right") for part in parts]


MEDIAPIPE_JOINTS = (
    "nose",
    *concatenate_sides("eye_inner", "eye", "eye_outer"),
    *("left_ear", "right_ear", "mouth_left", "mouth_right"),
    *interleave_sides("shoulder", "elbow", "wrist", "pinky", "index", "thumb"),
    *interleave_sides("hip", "knee", "ankle", "heel", "foot_index"),
)
MEDIAPIPE_PARENTS = (
    *(-1, 0, 1, 2, 0, 4, 5, 3, 6, 0, 0),  # face
    *(0, 0, 11, 12, 13, 14, 15, 16, 15, 16, 15, 16),  # arms
    *(11, 12, 23, 24, 25, 26, 27, 28, 27, 28),  # legs
)
COCO_JOINTS = (
    "nose",
    *interleave_sides("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"),
)
COCO_PARENTS = (-1, 0, 0, 1, 2, 0, 0, 5, 6, 7, 8, 5, 6, 11, 12, 13, 14)
OPENPOSE_JOINTS = (  # its BODY_25
    *("nose", "neck", "right_shoulder", "right_elbow", "right_wrist"),
    *("left_shoulder", "left_elbow", "left_wrist", "mid_hip"),
    *("right_hip", "right_knee", "right_ankle", "left_hip", "left_knee", "left_ankle"),
    *("right_eye", "left_eye", "right_ear", "left_ear"),
    *concatenate_sides("big_toe", "small_toe", "heel"),
)
OPENPOSE_PARENTS = (
    *(-1, 0, 1, 2, 3, 1, 5, 6, 1, 8, 9, 10, 8, 12, 13),  # body
    *(0, 0, 15, 16, 14, 19, 14, 11, 22, 11),  # face and feet
)
LAYOUTS: dict[str, tuple[tuple[str, ...], tuple[int, ...]]] = {
    "mediapipe": (MEDIAPIPE_JOINTS, MEDIAPIPE_PARENTS),
    "coco": (COCO_JOINTS, COCO_PARENTS),
    "openpose": (OPENPOSE_JOINTS, OPENPOSE_PARENTS),
}


def link_joints(joints: list, links: dict) -> tuple[int, ...]:
    """Return the index of each joint's nearest ancestor among `joints`, or else -1.

    `links` maps each joint of the whole skeleton to its parent.
    """
    parents = []
    for joint in map(links.get, joints):
        while joint in links and joint not in joints:
            joint = links[joint]
        parents.append(joints.index(joint) if joint in joints else -1)
    return tuple(parents)


def get_mirror_order(joints: Sequence[str] | None) -> list[int] | None:
    """Return each joint's twin on the other side (itself on the midline), or None without sides.

    Twins differ only by left/right or l/r: LeftArm, lfemur, Hand_L, mouth_left.
    """
    names = [name.lower() for name in joints or ()]
    order = list(range(len(names)))
    for left, name in enumerate(names):
        for side in re.finditer("left|l", name):
            other = "right" if side[0] == "left" else "r"
            twin = name[: side.start()] + other + name[side.end() :]
            if twin in names and order[right := names.index(twin)] == right:
                order[left], order[right] = right, left
                break
    return order if order != sorted(order) else None


def find_side_pairs(joints: Sequence[str] | None) -> list[tuple[int, int]]:
    """Return every (left, right) pair of joint indices."""
    names = [name.lower() for name in joints or ()]
    twins = enumerate(get_mirror_order(names) or ())
    return [(joint, twin) for joint, twin in twins if names[joint] < names[twin]]  # l < r


def subsample_frames(frames: ndarray, count: int = 100) -> ndarray:
    """Return at most `count` evenly spaced frames. A hundred suffice to judge size or direction."""
    return frames[:: len(frames) // count + 1]


def find_hip_pair(poses: ndarray, joints: Sequence[str] | None) -> tuple[int, int]:
    """Return the two joints, twins if any, whose horizontal distance varies least: the hips."""
    twins = sorted((min(pair), max(pair)) for pair in find_side_pairs(joints))
    pairs = twins or list(combinations(range(min(poses.shape[1], 64)), 2)) or [(0, 0)]
    projected = subsample_frames(poses, 1000)[..., :2]  # (T, J, 2)
    first, second = np.transpose(pairs)
    distance = np.linalg.norm(projected[:, first] - projected[:, second], axis=-1)  # (T, pairs)
    return pairs[np.argmax(distance.mean(axis=0) / (distance.std(axis=0) + 0.01))]


def normalize_vectors(vectors: ndarray) -> ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def find_nearest_axis(vector: ndarray) -> str:
    return list(AXES)[np.concatenate([vector, -vector]).argmax()]


def get_up_rotation(up: str) -> ndarray:
    """Return the rotation R, never a reflection, such that `points @ R` maps axis `up` to z."""
    across = AXES["y" if "x" in up else "x"]
    return np.array([across, np.cross(AXES[up], across), AXES[up]], np.float32).T  # y: (x, -z, y)


def find_feet(poses: ndarray, joints: Sequence[str] | None) -> tuple[int, ...]:
    """Return the lowest joint and its twin, if they lie well below a root that translates."""
    if poses.shape[2] != 3 or poses.shape[1] < 3 or np.ptp(poses[:, 0], axis=0).max() < 0.01:
        return ()
    height = np.median(poses[:, :, 2] - poses[:, :1, 2], axis=0)  # (J,) above the root
    lowest, second = np.argsort(height)[:2].tolist()
    twins = get_mirror_order(joints)
    twin = twins[lowest] if twins else second
    return (lowest, twin) if twin != lowest and height[twin] < -MIN_LEG_LENGTH else ()


def select_tracked(pose: ndarray, frame_count: int = 50) -> tuple[ndarray, ndarray]:
    """Return a sample without NaN: up to `frame_count` frames (T', J', C), and the joints (J',)."""
    joints = np.arange(pose.shape[1])
    if np.isnan(subsample_frames(pose, frame_count)).any():
        is_tracked = ~np.isnan(pose.sum(axis=2))  # (T, J)
        joints = joints[is_tracked[is_tracked.sum(axis=1).argmax()]]
        pose = pose[is_tracked[:, joints].all(axis=1)][:, joints]
    return subsample_frames(pose, frame_count), joints


def compute_sizes(poses: ndarray) -> ndarray:
    """Return the joints' mean distance from their centroid, (..., J, C) -> (...). Adult: 0.5 m."""
    return np.linalg.norm(poses - poses.mean(axis=-2, keepdims=True), axis=-1).mean(axis=-1)


def measure_body_size(pose: ndarray) -> float:
    """Return the median of `compute_sizes` over the tracked frames and joints."""
    frames, _ = select_tracked(pose)
    return float(np.median(compute_sizes(frames))) if frames.size else 0.0


def find_up_axis(poses: ndarray, heights: ndarray) -> str:
    """Return the axis from the feet to the head, or "z" if the frames (T, J, C) are as expected.

    `heights` (J,) are those of the upright body; only their order matters. A body that rests on
    the floor or on a bed may point anywhere, unless its feet are at zero along its own axis. In an
    image, the expected axis is -y.
    """
    directions = normalize_vectors((heights - heights.mean()) @ poses)  # (T, C)
    if poses.shape[2] == 2:
        return "y" if (directions[:, 1] > 0.5).mean() > 0.8 else "z"
    up = find_nearest_axis(directions.sum(axis=0))
    if up == "z" or (directions @ AXES[up] > 0.8).mean() < 0.8:
        return "z"
    lowest = poses[..., 2].min(axis=1)
    is_resting = lowest.min() > -0.05 and lowest.max() < MAX_BED_HEIGHT and np.ptp(lowest) < 0.3
    return "z" if is_resting and abs((poses @ AXES[up]).min()) > 0.15 else up


def compute_volumes(poses: ndarray, tetrahedra: ndarray) -> ndarray:
    """Return signed volumes (..., N) of N sets of four joints. Only a reflection negates them."""
    corners = poses.take(tetrahedra, axis=-2)  # (..., N, 4, 3)
    return np.linalg.det(normalize_vectors(corners[..., 1:, :] - corners[..., :1, :]))


def find_tetrahedra(poses: ndarray) -> ndarray:
    """Return the 32 sets of four joints whose volume changes sign least in `poses`, as (32, 4).

    Both hips, a knee and a toe are such a set. Each is ordered so that its volume is positive.
    """
    tetrahedra = np.random.default_rng(0).integers(poses.shape[1], size=(2000, 4))
    volumes = compute_volumes(subsample_frames(poses), tetrahedra)  # (T, 2000)
    signs = np.tanh(10 * volumes).mean(axis=0)  # a nearly flat set counts for less
    tetrahedra[signs < 0] = tetrahedra[signs < 0][:, [0, 1, 3, 2]]
    return tetrahedra[abs(signs).argsort()[-32:]]


def is_mirrored(poses: ndarray, tetrahedra: ndarray) -> ndarray:
    """Whether nearly all the volumes of `find_tetrahedra` are negative: (..., T, J, 3) -> (...)."""
    return (compute_volumes(poses[..., ::3, :, :], tetrahedra) < 0).mean(axis=(-2, -1)) > 0.8
