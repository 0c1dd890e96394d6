"""Read MoGaze and GIMO, as the preprocessing of github.com/CraneHzm/GazeMotion writes them.

Tested on generated files in that layout only: we have no copy of either data set.
"""

import re
from pathlib import Path

import numpy as np
from numpy import ndarray

from sources.clip import Clip, ReadOptions
from sources.files import InputError, load_array
from sources.skeleton import concatenate_sides, get_up_rotation, interleave_sides, normalize_vectors

FPS = 30
POSE_SUFFIX = "_pose_xyz.npy"
TOLERANCE = 1e-6  # metres; no eye is as steady as this

MOGAZE_JOINTS = (
    "base", "pelvis", "torso", "neck", "head",
    *concatenate_sides("inner_shoulder", "shoulder", "elbow", "wrist"),
    *concatenate_sides("hip", "knee", "ankle", "toe"),
)  # fmt: skip
MOGAZE_PARENTS: tuple = (-1, 0, 1, 2, 3, 2, 5, 6, 7, 2, 9, 10, 11, 0, 13, 14, 15, 0, 17, 18, 19)
MOGAZE_SPLITS = "(?P<train>p[16]_[12]|p[245]_1)|(?P<test>p7_[13])"  # the paper's directories
GIMO_JOINTS = (
    "pelvis", "left_hip", "right_hip", "spine1", "left_knee", "right_knee", "spine2",
    "left_ankle", "right_ankle", "spine3", "left_foot", "right_foot", "neck",
    "left_collar", "right_collar", "head", *interleave_sides("shoulder", "elbow", "wrist"), "jaw",
)  # fmt: skip
GIMO_SPLITS = "(?P<train>train)|(?P<test>test)"
GIMO_PARENTS = (-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 15)


def read_gazemotion(path: Path, options: ReadOptions) -> list[Clip]:
    """Read one *_pose_xyz.npy, with the *_gaze.npy and *_head.npy beside it."""
    name = path.name.removesuffix(POSE_SUFFIX)
    directory = path.absolute().parent.name
    pose = load_rows(path, 63, 69)
    gaze, head = (load_rows(path.with_name(f"{name}_{key}.npy"), 3) for key in ("gaze", "head"))
    if not len(pose) == len(gaze) == len(head):
        raise InputError(f"{path}: has {len(pose)} frames, gaze {len(gaze)} and head {len(head)}")
    gaze, head = normalize_vectors(np.where(np.isnan(pose[:, :1]), np.nan, [gaze, head]))
    pose = pose.reshape(len(pose), -1, 3)
    notes = []
    if pose.shape[1] == len(MOGAZE_JOINTS):
        # Directory p6_2 is person 6's second recording, and pick_001 recurs in each of them.
        subject = re.sub(r"^(p\d+)_\d+$", r"\1", directory)
        name = f"{directory}_{name}"
        joints = MOGAZE_JOINTS
        parents = MOGAZE_PARENTS
        up = "z"
        splits = MOGAZE_SPLITS
    else:
        # Files are <scene>_<date and time>_<frame>. Each scene was recorded on one day, so a day
        # keeps scenes and sequences whole, and is the likeliest to keep a person whole too.
        day = re.search(r"\d{4}-\d\d-\d\d", name)
        subject = day[0] if day else name.rsplit("_", 2)[0]
        joints = GIMO_JOINTS
        parents = GIMO_PARENTS
        up = "y"
        splits = GIMO_SPLITS
        gaze[find_filled_gaze(pose[:, joints.index("head")], gaze)] = np.nan
        notes.append("GIMO names no subjects: a day or a scene counts as one, so people may recur")
    rotation = get_up_rotation(up)
    clip = Clip(
        pose @ rotation * (options.scale or 1),
        FPS,
        gaze @ rotation,
        head @ rotation,
        parents=parents,
        joints=joints,
        protocol="gazemotion",
        source=str(path),
        name=name,
        subject=subject,
        split=match.lastgroup if (match := re.fullmatch(splits, directory)) else None,
        notes=notes,
    )
    return [clip]


def load_rows(path: Path, *widths: int) -> ndarray:
    """Return (T, width) as floats. The preprocessing leaves a lost frame as zeros: it is NaN."""
    rows = load_array(path)
    if not (rows.ndim == 2 and rows.size and rows.shape[1] in widths and rows.dtype.kind in "fiu"):
        expected = f"rows of {' or '.join(map(str, widths))} numbers"
        raise InputError(f"{path}: holds {rows.dtype} of shape {rows.shape}, expected {expected}")
    return np.where(rows.any(axis=1, keepdims=True), rows.astype(float), np.nan)


def find_filled_gaze(head: ndarray, gaze: ndarray) -> ndarray:
    """Return (T,): where GIMO's gaze was lost, and was aimed at the sequence's mean gaze point.

    That mean depends on the future. It shows as rays that pass exactly through one point or, from
    a head that is still, as one direction that recurs exactly.
    """
    _, inverse, counts = np.unique(gaze, axis=0, return_inverse=True, return_counts=True)
    is_filled = counts[inverse] > 1
    moments = np.cross(head, gaze)  # (T, 3); two lines meet if g1 . m2 + g2 . m1 = 0
    for frame, (origin, ray) in enumerate(zip(head, gaze)):
        meets = abs(gaze @ moments[frame] + moments @ ray) < TOLERANCE
        if is_filled[frame] or meets.sum() < 3:
            continue
        # How far along this ray each of the others crosses it
        normals = np.cross(ray, gaze[meets])  # (N, 3)
        depths = np.vecdot(np.cross(head[meets] - origin, gaze[meets]), normals)
        depths = np.sort(depths / (np.vecdot(normals, normals) + 1e-30))
        for depth in depths[1:][(np.diff(depths) < TOLERANCE) & (depths[1:] > 0.01)][:1]:
            misses = np.linalg.norm(np.cross(origin + depth * ray - head, gaze), axis=1)
            is_filled |= misses < 10 * TOLERANCE
    return is_filled & np.isfinite(gaze[~is_filled]).any()  # a mean needs some measured gaze
