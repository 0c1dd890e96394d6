"""Read EyeNavGS (Ding et al., arXiv:2506.02380): the heads and eyes of people who walk in VR.

A trace, such as user101_truck.csv, has a row for each eye in turn, in its scene's tilted axes and
units. The body is the head's position alone. Where the eyes look (`gaze`) and where the head points
(`head`) are separate cues, so that neither is part of the body.
"""

import csv
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy import ndarray

from sources.clip import Clip, ReadOptions
from sources.files import InputError, NoRecordingError, convert_errors, read_text
from sources.skeleton import get_up_rotation, normalize_vectors

FPS = 30
SETTINGS_FILE = "scene_setting.csv"
TRACE_COLUMNS = (
    "ViewIndex Timestamp PositionX PositionY PositionZ "
    "QuaternionX QuaternionY QuaternionZ QuaternionW GazeQX GazeQY GazeQZ GazeQW"
)
FORWARD = np.array([0, 0, -1.0])  # in the frame of a head or an eye; y is up
# Runs in checkpoint formats 1 and 2 have this body: the head and points fixed to it, in metres.
HEADSET_LAYOUT = "headset"
HEADSET_JOINTS = ("head", "front", "left_side", "right_side")
HEADSET_POINTS = np.array([(0, 0, 0), (0, 0, -0.25), (-0.25, 0, 0), (0.25, 0, 0)])
MAX_SAMPLE_AGE = 0.1  # seconds; a frame whose last sample is older counts as lost
FROZEN_SAMPLES = 30  # a live gaze never stays the same for so long
# In the head's frame, a stuck gaze spreads by at most 2.5 degrees, and a live one by over 4.
MIN_GAZE_SPREAD = np.radians(3.3)


def read_eyenavgs(path: Path, options: ReadOptions) -> list[Clip]:
    """Return one clip. The files state rate, unit and axes, so only `options.layout` is used."""
    if path.name == SETTINGS_FILE:
        raise NoRecordingError(f"{path}: holds the scenes' settings, not a trace")
    name = re.match(r"(user\d+)_([a-z]+)", path.name)
    if not name:
        raise InputError(f"{path}: a trace's name must give user and scene: user101_truck.csv")
    tilt, scale = read_scene(path, name[2])
    times, positions, head, eyes = read_trace(path)
    gaze = compute_gaze(path, head, eyes)
    if (np.diff(times) <= 0).any() or np.diff(times).mean() > 1:
        raise InputError(f"{path}: damaged: its timestamps must increase, by less than 1 s a row")
    # The two sites scale their scenes differently. In the published traces this is 60 to 70 mm.
    eye_distance = np.median(np.linalg.norm(positions[:, 0] - positions[:, 1], axis=1)) / scale
    if not 0.057 < eye_distance < 0.073:
        raise InputError(f"{path}: eyes {eye_distance:.3f} m apart: another site's settings?")
    points = positions.mean(axis=1, keepdims=True) / scale  # (N, 1, 3)
    points = points + rotate_vectors(head[:, None], HEADSET_POINTS)  # (N, 4, 3)

    # Each frame is made from samples no later than itself: interpolating would leak the future.
    # At 36 Hz, holding the last sample would make steady motion jerk, so its step is extrapolated.
    grid = np.arange(times[1], times[-1], 1 / FPS)
    last = np.searchsorted(times, grid, side="right") - 1  # (T,)
    age = grid - times[last]
    fraction = np.minimum(age / (times[last] - times[last - 1]), 1)[:, None, None]
    pose = points[last] + fraction * (points[last] - points[last - 1])
    gaze = gaze[last]
    pose[age > MAX_SAMPLE_AGE] = gaze[age > MAX_SAMPLE_AGE] = np.nan

    to_world = rotate_vectors(tilt, np.eye(3)) @ get_up_rotation("y")
    joint_count = 4 if options.layout == HEADSET_LAYOUT else 1
    clip = Clip(
        (pose @ to_world)[:, :joint_count],
        FPS,
        gaze=gaze @ to_world,
        head=normalize_vectors((pose[:, 1] - pose[:, 0]) @ to_world),
        parents=(-1, 0, 0, 0)[:joint_count],
        joints=HEADSET_JOINTS[:joint_count],
        source=str(path),
        name=path.stem,
        subject=name[1],
    )
    return [clip]


def read_scene(path: Path, scene: str) -> tuple[ndarray, float]:
    """Return the quaternion that levels the scene, and the scene's units per metre."""
    candidates = [directory / SETTINGS_FILE for directory in path.resolve().parents[:3]]
    settings = next(filter(Path.is_file, candidates), None)
    if not settings:
        raise InputError(f"{path}: {SETTINGS_FILE} must be in its directory or up to two above")
    for row in csv.reader(read_text(settings).splitlines()):
        if row[:1] == [scene]:
            with suppress(ValueError):
                x, y, z, w, scale = map(float, ",".join(row[1:3]).split(","))
                if scale > 0:
                    return np.array([x, y, z, w]), scale
            raise InputError(f"{settings}: truncated or damaged: {scene} lacks a rotation or scale")
    raise NoRecordingError(f"{path}: {SETTINGS_FILE} does not list its scene")  # user21_trian.csv


def read_trace(path: Path) -> list[ndarray]:
    """Return seconds (N,), eye positions (N, 2, 3), head (N, 4) and eye quaternions (N, 2, 4)."""
    text = read_text(path)
    header, *rows = text.strip().splitlines()
    names = header.replace("timestep", "Timestamp").split(",")  # the two sites differ
    required = TRACE_COLUMNS.split()
    with convert_errors(f"{path}: truncated or damaged", ValueError):
        if missing := [name for name in required if name not in names]:
            raise ValueError(f"its header lacks {', '.join(missing)}")
        if len(rows) < 4 or not text.endswith("\n"):
            raise ValueError("it ends within a row, or has fewer than 4")
        table = np.loadtxt(rows[: len(rows) // 2 * 2], delimiter=",")  # many end on a left eye
        if table.shape[1] != len(names) or not (np.abs(table) < 1e9).all():
            raise ValueError("its rows do not hold a finite number for each column")
        table = table[:, [names.index(name) for name in required]].reshape(-1, 2, len(required))
        if (table[..., 0] != (0, 1)).any():
            raise ValueError("its rows are not the left and the right eye in turn")
    return [table[:, 0, 1] / 1000, table[..., 2:5], table[:, 0, 5:9], table[..., 9:]]


def compute_gaze(path: Path, head: ndarray, eyes: ndarray) -> ndarray:
    """Return the eyes' mean direction (N, 3). A tracker that is off freezes in scene or head."""
    gaze = normalize_vectors(rotate_vectors(eyes, FORWARD).sum(axis=1))
    in_head = rotate_vectors(head * (-1, -1, -1, 1), gaze)
    spread = np.median(np.linalg.norm(in_head - np.median(in_head, axis=0), axis=1))
    is_frozen = (eyes[FROZEN_SAMPLES:] == eyes[:-FROZEN_SAMPLES]).all(axis=(1, 2))
    gaze[FROZEN_SAMPLES:][is_frozen] = np.nan
    if spread < MIN_GAZE_SPREAD or np.isnan(gaze).mean() > 0.5:
        raise NoRecordingError(f"{path}: has no live gaze")
    return gaze


def rotate_vectors(quaternions: ndarray, vectors: ndarray) -> ndarray:
    """Rotate (..., 3) by quaternions (..., 4), ordered x, y, z, w."""
    axis, w = np.split(normalize_vectors(quaternions), [3], axis=-1)
    # v' = v + 2 q x (q x v + w v)
    return vectors + 2 * np.cross(axis, np.cross(axis, vectors) + w * vectors)
