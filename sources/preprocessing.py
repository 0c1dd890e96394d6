"""From a recording as it was read to valid pieces: known units, no gaps or jumps, one frame rate.

Shapes, names and flags decide what the numbers mean. The checks here look at the values, but
only to refuse them and to name the flag that settles the matter.

Axes: N clips, T frames, J joints.
"""

import math
import re
from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
from numpy import ndarray

from sources import skeleton
from sources.clip import CUE_KEYS, PROTOCOLS, Clip, classify_cue, stack_samples
from sources.files import InputError
from sources.skeleton import MIN_BODY_JOINTS, measure_body_size

# Body sizes are those of `measure_body_size`: an adult has about 0.5 m, and a hand 0.04 m.
MIN_BODY_SIZE, MAX_BODY_SIZE = 0.015, 1.5  # metres
MAX_POINTS_SIZE = 5.0  # of a few tracked devices in metres, or of a close-up in image widths
MAX_SIZE_RATIO = 6  # in one data set: above an adult's to a child's, and below a factor of ten
# A point cue's distance from the root, in metres or image widths. Nearer ones count as the minimum.
MIN_POINT_DISTANCE, MAX_POINT_DISTANCE = 0.5, 100
MAX_DISTANCE_RATIO = 50  # between the clips of one data set; centimetres for metres would be 100
POINT_HINT = "a point needs the pose's unit, and a distant target is better as NAME_direction"
IMAGE_HINT = "--image-size WxH if they are landmarks in an image"
MIRROR_HINT = "one is mirrored; negate an axis (swapping y and z mirrors a body)"
MAX_FILLED_GAP = 0.2  # seconds
MAX_BODY_SPEED = {3: 12.0, 2: 3.0}  # of the median joint, in metres or image widths a second
MAX_JOINT_SPEED = {3: 18.0, 2: np.inf}  # in 2D, occluded landmarks jump all the time
RATE_TOLERANCE = 0.005  # 29.97 fps counts as 30
TIME_TOLERANCE = 1e-3  # frames
ALIGNMENT_PERIOD = 15  # frames, of which at least one is recorded; speed changes by at most 1/15


# Checks -------------------------------------------------------------------------------------------


def check_clip(clip: Clip) -> None:
    """Refuse values that are not an upright body in metres, or in image units."""
    poses, joints = skeleton.select_tracked(clip.pose)
    size = measure_body_size(clip.pose)
    options, is_3d = clip.options, clip.is_3d
    is_body = len(joints) >= MIN_BODY_JOINTS and size > 0
    clip.require(is_3d or size < MAX_POINTS_SIZE, "its values are pixels; pass --image-size WxH")
    is_ambiguous = clip.kind in ("npz", "npy") and not (options.up or options.scale)
    if is_3d and is_body and is_ambiguous:
        low, high = np.quantile(poses, [0.05, 0.95], axis=(0, 1), method="lower")  # (3,) each
        is_in_image = (low.min() > -0.1 and high.max() < 1.1) or size > MAX_POINTS_SIZE
        clip.require(
            not (is_in_image and low[2] >= 0 and 0.5 < high[2] < 1.1),
            f"the third coordinate could be a confidence; pass {IMAGE_HINT}, or --up z if 3D",
        )
    if is_3d and not (MIN_BODY_SIZE < size < MAX_BODY_SIZE if is_body else size < MAX_POINTS_SIZE):
        scale = (options.scale or 1) * 10.0 ** round(math.log10(0.4 / size))
        raise InputError(
            f"{clip.source}: joints lie {size:.3g} units from the body's centre, so the unit is "
            f"not metres; pass --scale (probably {scale:g}), or {IMAGE_HINT}"
        )
    for key in clip.list_keys("point"):
        distance = np.median(measure_point_distances(clip, key))
        cause = f"its {key} lies {distance:.3g} units from the root; {POINT_HINT}"
        clip.require(distance < MAX_POINT_DISTANCE, cause)
    if is_body and clip.kind in ("npz", "npy", "clip", "csv"):  # other formats know their axes
        names = [clip.joints[joint] for joint in joints] if clip.joints else []
        check_up_axis(clip, poses, estimate_heights(poses, names))


def measure_point_distances(clip: Clip, key: str) -> ndarray:
    """Return the point cue's distance from the root in each frame that has both. Never empty."""
    distances = np.linalg.norm(clip.extras[key] - clip.pose[:, 0], axis=1)
    tracked = distances[~np.isnan(distances)]
    return np.maximum(tracked if tracked.size else np.zeros(1), MIN_POINT_DISTANCE)


def estimate_heights(poses: ndarray, names: list[str]) -> ndarray:
    """Return (J,) values that increase from the feet to the head, or zeros if that is unknown."""
    is_top, is_bottom = (
        np.array([bool(re.search(pattern, name, re.IGNORECASE)) for name in names])
        for pattern in ("head|nose|neck|shoulder", "ankle|foot|hip|pelvis")
    )
    if is_top.any() and is_bottom.any():
        return is_top / is_top.sum() - is_bottom / is_bottom.sum()
    # Without names, take the first principal axis. Most joints are in the upper body, so the
    # distribution along that axis is skewed towards the feet.
    pose = poses[len(poses) // 2]
    scores, extents, _ = np.linalg.svd(pose - pose.mean(axis=0), full_matrices=False)
    is_standing_figure = len(extents) == 3 and extents[0] > max(1.5 * extents[1], 1)
    return scores[:, 0] * -np.sign(scores[:, 0].max() + scores[:, 0].min()) * is_standing_figure


def check_up_axis(clip: Clip, poses: ndarray, heights: ndarray) -> None:
    stated = clip.options.up
    if clip.is_z_up or (up := skeleton.find_up_axis(poses, heights)) == "z":
        return
    if not clip.is_3d:
        clip.require(stated == "-y", "the body is upside down; pass --up y, or --up=-y for y down")
        return
    # Name the axis as the file has it, before any --up was applied.
    up = skeleton.find_nearest_axis(skeleton.get_up_rotation(stated or "z") @ skeleton.AXES[up])
    raise InputError(
        f"{clip.source}: the body is on its side or upside down; pass --up={up} "
        f"(or --up z if it really lies so, or {IMAGE_HINT})"
    )


def check_range(clips: list[Clip], values: Any, limit: float, cause: str) -> None:
    """Refuse `values`, one for each clip, that differ by more than `limit`."""
    if np.ptp(values) > limit:
        sources = f"{clips[np.argmax(values)].source} and {clips[np.argmin(values)].source}"
        raise InputError(f"{sources} differ in {cause}")


def check_consistency(clips: list[Clip]) -> None:
    """Refuse clips that differ in unit, floor height, handedness or kind of affect."""
    kinds = [classify_cue(clip.affect) for clip in clips]
    check_range(clips, kinds, 1, "affect: probabilities and logits")
    for key in sorted(
        {key for clip in clips for key in clip.list_keys("point") if clip.has_values(key)}
    ):
        with_cue = [clip for clip in clips if clip.has_values(key)]
        distances = np.log([np.median(measure_point_distances(clip, key)) for clip in with_cue])
        cause = f"the distance of {key} from the root; {POINT_HINT}"
        check_range(with_cue, distances, math.log(MAX_DISTANCE_RATIO), cause)
    samples = stack_samples(clips)  # (N, 8, J, C)
    if not clips[0].is_3d:  # a close-up may be of any size
        return
    hint = "convert one with datasets.py --out and"
    sizes = np.log(skeleton.compute_sizes(samples).mean(axis=1) + 1e-9)
    cause = f"body size, by a factor of {np.exp(np.ptp(sizes)):.3g}; {hint} --scale"
    check_range(clips, sizes, math.log(MAX_SIZE_RATIO), cause)
    if samples.shape[2] >= MIN_BODY_JOINTS and clips[0].protocol == "standard":
        floors = np.median(samples[..., 2].min(axis=2), axis=1)
        # A body may be on a ladder but not below the floor. Root-centred poses have no floor.
        if floors.min() < -0.4 and samples[:, :, 0, 2].any():
            check_range(clips, floors, 0.6, f"floor height; {hint} --floor")
        tetrahedra = skeleton.find_tetrahedra(np.concatenate(samples))
        is_mirrored = skeleton.is_mirrored(samples, tetrahedra)
        check_range(clips, is_mirrored.astype(int), 0, f"handedness: {MIRROR_HINT}")


# Lost values --------------------------------------------------------------------------------------


def mask_lost_points(pose: ndarray) -> ndarray:
    """Trackers write zeros or -1 for a lost point. Return `pose` with NaN in their place."""
    is_root_centred = pose.shape[2] == 3 and not pose[:, 0].any()
    for sentinel in (-1, 0):
        if pose.shape[1] == 1 or sentinel not in pose[:, int(is_root_centred) :, 0]:
            continue
        is_lost = (pose == sentinel).all(axis=2)  # (T, J)
        is_absent = is_lost | np.isnan(pose[..., 0])
        is_empty = is_absent.all(axis=1)  # (T,)
        is_constant = is_absent.all(axis=0)  # (J,)
        # A joint that is always at the origin, with the others around it, is the pose's centre.
        is_around = ((pose < sentinel).any(axis=1).sum(axis=0) > (~is_empty).sum() / 2).all()
        if is_around or (pose.shape[2] == 3 and is_constant[0]):
            is_lost[:, is_constant] = False
        # The root may pass through the origin. Then the nearest joint is as near as usual.
        distances = np.linalg.norm(pose[:, 1:] - pose[:, :1], axis=2)
        nearest = np.where(distances > 0, distances, np.inf).min(axis=1)  # (T,)
        if not is_absent[:, 0].all():
            is_lost[:, 0] &= nearest >= 1.5 * np.median(nearest[~is_absent[:, 0]])
        pose = np.where((is_lost | is_empty[:, None])[..., None], np.nan, pose)
    return pose


def normalize_directions(clip: Clip, key: str) -> ndarray:
    """Return the cue `key` at unit length, with NaN for zeros (a blink). Refuse positions."""
    vectors = clip.get_streams()[key]
    length = np.linalg.norm(vectors, axis=1, keepdims=True)  # (T, 1)
    if key in CUE_KEYS and (length > 1.05).any():
        # Points in a room lie well above the floor, and their length varies as much as they do.
        values = vectors[length[:, 0] > 0]
        lengths = length[length > 0]
        is_scaled = np.ptp(lengths) < 0.001 * np.ptp(values, axis=0).max()
        clip.require(
            is_scaled or not clip.is_3d or not 0.3 < np.median(values[:, 2]) < 3,
            f"{key} seems to hold points, but {key} is a direction; subtract the head's position",
        )
    return np.where(abs(length - 1) < 0.01, vectors, vectors / np.where(length > 0, length, np.nan))


def fill_gaps(values: ndarray, fps: float) -> ndarray:
    """Hold the last tracked value for MAX_FILLED_GAP. Interpolation would leak later frames."""
    is_lost = np.isnan(values)
    if not is_lost.any():
        return values
    frame = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    last_tracked = np.maximum.accumulate(np.where(is_lost, 0, frame), axis=0)
    is_recent = frame - last_tracked <= round(MAX_FILLED_GAP * fps)
    return np.take_along_axis(values, np.where(is_recent, last_tracked, frame), axis=0)


# Cutting and resampling ---------------------------------------------------------------------------


def find_intervals(mask: ndarray) -> list[list[int]]:
    """Return the [start, stop) of each run of True."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def find_jumps(pose: ndarray, fps: float) -> ndarray:
    """Return the frames that no body could have reached from the frame before."""
    step = pose[1:] - pose[:-1]
    coordinates = pose.shape[2]
    # Above 30 fps, a step counts as 1/30 s: tracking jitter does not shrink with the period.
    speed = np.sqrt(np.einsum("tjc,tjc->tj", step, step)) * min(fps, 30)  # (T - 1, J)
    is_jump = (speed > MAX_BODY_SPEED[coordinates]).mean(axis=1) > 0.5
    return 1 + np.flatnonzero(is_jump | (speed > MAX_JOINT_SPEED[coordinates]).any(axis=1))


def get_rate_ratio(clip: Clip, fps: float) -> float:
    """Return the number of the clip's frames for each frame at `fps`."""
    return 1 if abs(clip.fps / fps - 1) <= RATE_TOLERANCE else clip.fps / fps


def align_to_recorded_frames(time: ndarray, recorded: ndarray) -> tuple[ndarray, ndarray]:
    """Warp uniform times so that some equal `recorded` ones. Also return which lie between two.

    An interpolated frame depends on the next recorded one, so no observation may end on it. From
    24 fps every fifth new frame is a recorded one, and nothing is warped. From 28.7 hardly any
    would be, so in each half second the nearest moves back onto one, and the rest follow linearly.
    """

    def find_previous(times: ndarray) -> ndarray:
        return recorded[np.searchsorted(recorded, times + TIME_TOLERANCE).clip(1) - 1]

    lag = time - find_previous(time)
    blocks = abs(lag[: len(lag) - len(lag) % ALIGNMENT_PERIOD]).reshape(-1, ALIGNMENT_PERIOD)
    nearest = ALIGNMENT_PERIOD * np.arange(len(blocks)) + blocks.argmin(axis=1)
    nearest = nearest[abs(lag[nearest]) < 1]  # a pause is not warped away
    knots = np.union1d(nearest, np.flatnonzero(abs(lag) < TIME_TOLERANCE))
    if len(knots):
        time = (time - np.interp(time, time[knots], lag[knots])).clip(0, time[-1] + TIME_TOLERANCE)
    is_between = abs(time - find_previous(time)) >= TIME_TOLERANCE
    return np.where(is_between, time, find_previous(time)), is_between


def interpolate_streams(
    clip: Clip, before: ndarray, after: ndarray, weight: ndarray
) -> dict[str, ndarray]:
    """Return each stream between the frames `before` and `after`; at a `weight` of 0, the first."""
    streams = {}
    for key, values in clip.get_streams().items():
        start, end = values[before].T, values[after].T  # time last, to broadcast with `weight`
        streams[key] = np.where(weight, start + weight * (end - start), start).T
    return streams


def resample_clip(clip: Clip, fps: float, keep_last: bool = False) -> Clip:
    """Interpolate linearly, from the first frame on or, with `keep_last`, up to the last."""
    if get_rate_ratio(clip, fps) == 1:
        return clip.replace_streams({}, fps)
    count = int((len(clip) - 1) * fps / clip.fps + 1e-6) + 1
    time = np.arange(count) * clip.fps / fps  # in the clip's own frames
    time += len(clip) - 1 - time[-1] if keep_last else 0
    is_between = np.ones(count, bool)
    recorded = np.flatnonzero(clip.is_recorded)
    if len(recorded):
        time, is_between = align_to_recorded_frames(time, recorded)
    before = time.astype(int)
    after = np.ceil(time).astype(int).clip(max=len(clip) - 1)
    streams = interpolate_streams(clip, before, after, (time - before).astype(np.float32))
    return clip.replace_streams(streams | {"interpolated": is_between[:, None]}, fps)


def cut_clip(clip: Clip, counts: Counter[str]) -> list[tuple[int, Clip]]:
    """Return the pieces without a gap or a jump, each after its first frame. Update `counts`."""
    streams = {key: fill_gaps(values, clip.fps) for key, values in clip.get_streams().items()}
    filled = clip.replace_streams(streams)
    intervals = [[0, len(clip)]]
    if filled.pose is not clip.pose:
        is_lost = np.isnan(filled.pose).any(axis=2)  # (T, J)
        is_tracked = ~is_lost.any(axis=1)
        for start, stop in find_intervals(np.isnan(clip.pose).any(axis=(1, 2))):
            is_short = is_tracked[start:stop].all()
            counts["short gaps filled" if is_short else "long gaps cut out"] += 1
            is_tracked[start:stop] = is_short  # a pose held into a long gap is no real motion
        intervals = find_intervals(is_tracked)
        lost_counts = is_lost[~is_lost.all(axis=1)].sum(axis=0)
        if lost_counts.any():
            often_lost = np.flatnonzero(2 * lost_counts > lost_counts.max())
            names = ",".join(str(clip.joints[j] if clip.joints else j) for j in often_lost)
            counts[f"clips with long gaps in single joints (try --drop-joints {names})"] += 1
    pieces = []
    for start, stop in intervals:
        jumps = []
        if PROTOCOLS[clip.protocol].cut_at_jumps:
            jumps = (start + find_jumps(filled.pose[start:stop], clip.fps)).tolist()
        counts["jumps cut"] += len(jumps)
        pieces += [(first, filled[first:last]) for first, last in pairwise([start, *jumps, stop])]
    return pieces


def clean_clip(clip: Clip, counts: Counter[str]) -> list[Clip]:
    """Return the pieces of `cut_clip` at the protocol's frame rate, each with its `offset`."""
    fps = PROTOCOLS[clip.protocol].fps
    ratio = get_rate_ratio(clip, fps)
    pieces = []
    counts[f"clips resampled to {fps:g} fps"] += ratio != 1
    for first, piece in cut_clip(clip, counts):
        pieces.append(resample_clip(piece, fps))
        pieces[-1].offset = round(first / ratio)
    return pieces


def extract_window(clip: Clip, observe: int, frames: int, start: int | None) -> Clip:
    """Return the last `observe` frames or, from the clip's frame `start`, up to `frames` more."""
    fps = PROTOCOLS[clip.protocol].fps
    valid_ranges = []
    span = math.ceil((observe - 1) * get_rate_ratio(clip, fps) - 1e-6)  # in the clip's own frames
    counts = Counter[str]()
    for first, piece in cut_clip(clip, counts):
        if starts := range(first, first + len(piece) - span):
            if start is None and first + len(piece) == len(clip):
                return resample_clip(piece, fps, keep_last=True)[-observe:]
            if start is not None and start in starts:
                rest = resample_clip(piece[start - first :], fps)
                delay = int(rest.is_recorded[observe - 1 :].argmax())  # to end on a recorded frame
                return rest[delay : delay + observe + frames]
            valid_ranges.append(f"{first} to {starts[-1]}")
    position = "at its end" if start is None else f"from frame {start}"
    hints = [f"--start can be {', '.join(valid_ranges[-3:])}" if valid_ranges else "it has none"]
    hints += [f"{cause}: {count}" for cause, count in (+counts).items()]
    raise InputError(
        f"{clip.source}: the run needs {observe} tracked frames without a jump {position}; "
        + "; ".join(hints)
    )


def match_aspect(clip: Clip, aspect: float | None) -> Clip:
    """Centre a 2D clip at full height in an image of this aspect, so that bodies keep shape."""
    if aspect and clip.aspect and clip.aspect != aspect and not clip.is_3d:
        for key in ("pose", *clip.list_keys("point")):
            values = clip.get_streams()[key].copy()
            values[..., 0] = 0.5 + (values[..., 0] - 0.5) * clip.aspect / aspect
            clip = clip.replace_streams({key: values})
        clip.aspect = aspect
    return clip
