"""Read github.com/ischtz/jov2023-vr-objects: people in VR who place or point at an object.

Schuetz, Baltaretu and Fiehler, Journal of Vision 24(7), 2024. A session is a directory
data/<scene>_<task>/<person>/S00n, with a table of its trials and two logs for each trial, at 90 Hz.
The body is the positions of the head and the right hand. Where the eyes look (`gaze`) and where the
head points (`head`) are separate cues, so that neither is part of the body.
"""

import csv
from bisect import bisect
from collections import defaultdict
from pathlib import Path

import numpy as np

from sources.amc import compose_rotations
from sources.clip import Clip, ReadOptions
from sources.files import InputError, convert_errors, read_bytes, read_text

FPS = 30
PLACING_TASKS = ("kitchen_cube", "kitchen_object", "office_cube", "office_object")
POINTING_TASKS = ("kitchen_fixed", "kitchen_laser", "office_fixed", "office_laser")
# Before the response people mostly stand and look, so a clip is the response and these margins.
SECONDS_BEFORE, SECONDS_AFTER = 0.5, 1.0
BLINK_SECONDS = 0.5  # parsed before the clip, so that a blink at its start has a gaze to hold
MAX_SAMPLE_AGE = 2 / FPS  # seconds; a frame whose last sample is older counts as lost
MAX_MISSING_GAZE = 0.2  # when placing, persons 8 and 17 have no eye signal half the time
TRIAL_COLUMNS = "trial_num start_time t_response_start t_response_end"
# The logs are in Unity's axes, left-handed with y up. Swapping y and z gives right-handed, z up.
MOTION_COLUMNS = (
    "time head_pos_x head_pos_z head_pos_y right_pos_x right_pos_z right_pos_y "
    "head_rot_z head_rot_x head_rot_y"
)
EYE_COLUMNS = "time dir_x dir_y dir_z pupil_l pupil_r"
FORWARD = 0, 0, 1  # in the head's frame


def find_sessions(root: Path) -> list[Path]:
    """Return the trial tables of one task, or of a directory of tasks: the placing ones, if any."""
    for tasks in (PLACING_TASKS, POINTING_TASKS):
        directories = [parent / task for parent in (root, root / "data") for task in tasks]
        if root.resolve().name in tasks:
            directories = [root]
        if tables := [path for task in directories for path in task.glob("*/*/trial_results.csv")]:
            return sorted(tables)
    return []


def read_vr_objects(root: Path, options: ReadOptions) -> list[Clip]:
    """Return a clip for each trial. The files state rate, unit and axes: `options` is unused."""
    trials_by_person = defaultdict(list)
    for table in find_sessions(root.resolve()):
        for trial in csv.DictReader(read_text(table).splitlines()):
            trials_by_person[table.parents[1].name].append(read_trial(table, trial))
    clips = list[Clip]()
    trial_count = sum(map(len, trials_by_person.values()))
    for trials in trials_by_person.values():
        if trials.count(None) / len(trials) <= MAX_MISSING_GAZE:
            clips += filter(None, trials)
    rule = f"trials and people without an eye signal over {MAX_MISSING_GAZE:.0%} of the time"
    if not clips:
        raise InputError(f"{root}: holds only {rule}")
    clips[0].notes.append(f"{rule} skipped ({trial_count - len(clips)} trials)")
    return clips


def read_trial(table: Path, trial: dict[str, str]) -> Clip | None:
    """Return the clip for one row of a session's `table`, unless its eye signal is too sparse."""
    with convert_errors(f"{table}: truncated or damaged", KeyError, TypeError, ValueError):
        number, origin, start, stop = (float(trial[name]) for name in TRIAL_COLUMNS.split())
    start, stop = start - SECONDS_BEFORE, stop + SECONDS_AFTER
    path = table.parent / f"trackers/VR_move_T{number:03.0f}.csv"
    motion = read_log(path, MOTION_COLUMNS, start, stop)
    eyes = read_log(path.with_name(f"Eye_gaze_T{number:03.0f}.csv"), EYE_COLUMNS, start, stop)
    times, positions, angles = np.hsplit(motion, [1, 7])
    if not np.array_equal(eyes[:, :1], times):
        raise InputError(f"{path}: its times differ from those of its Eye_gaze log")

    # Each frame is the last sample no later than itself: interpolating would leak the future.
    grid = np.arange(start + (origin - start) % (1 / FPS), stop, 1 / FPS)
    sample = np.searchsorted(times[:, 0], grid, side="right") - 1  # (T,)
    pose = positions[sample].reshape(-1, 2, 3)
    pose[grid - times[sample, 0] > MAX_SAMPLE_AGE] = np.nan
    # Without a signal the tracker writes pupil sizes of -1, or a gaze exactly straight ahead.
    has_gaze = (eyes[:, 4:] > 0).any(axis=1) & (eyes[:, 1:4] != FORWARD).any(axis=1)
    if has_gaze[sample].mean() <= 1 - MAX_MISSING_GAZE:
        return None
    eyes[~has_gaze] = np.nan
    held = np.maximum.accumulate(np.arange(len(eyes)) * has_gaze)[sample]  # through blinks
    # Unity's Euler angles rotate about z, then x, then y. The rows are reordered to make z up.
    rotations = compose_rotations("zxy", angles)[:, [0, 2, 1]]  # (N, 3, 3)
    return Clip(
        pose,
        FPS,
        gaze=np.matvec(rotations, eyes[:, 1:4])[held],
        head=rotations[sample] @ FORWARD,
        parents=(-1, 0),
        joints=("head", "right_hand"),
        source=str(path),
        name=f"{table.parents[2].name}_{number:02.0f}",
        subject=f"p{table.parents[1].name:0>2}",  # a person has one number in all tasks
    )


def read_log(path: Path, columns: str, start: float, stop: float) -> np.ndarray:
    """Return `columns` of the rows that span `start` to `stop` seconds.

    Most of a log lies outside the response, so binary search finds the rows that are worth parsing.
    """
    header, *rows = read_bytes(path).splitlines()
    expected = f"{columns} from {start:g} to {stop:g} s"
    with convert_errors(f"{path}: truncated or damaged: expected {expected}", ValueError):
        first, response_end, last = (
            bisect(rows, time, key=lambda row: float(row.partition(b",")[0]))
            for time in (start - BLINK_SECONDS, stop - SECONDS_AFTER, stop)
        )
        if not 0 < first < response_end < len(rows):
            raise ValueError("rows are missing")
        indices = list(map(header.decode().split(",").index, columns.split()))
        return np.loadtxt(rows[first - 1 : last], delimiter=",", usecols=indices)
