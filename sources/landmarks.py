"""Read a CSV table of body landmarks as a clip. Names and flags decide what its numbers mean.

1. A long table, with a row for each landmark of each frame, is pivoted to a wide one.
2. Column names give each landmark's x, y, z and visibility, the frame, the time and the emotions.
3. The coordinates become image units, or metres with z up.
4. The N recorded frames are laid on a regular grid of T frames, with NaN where none was recorded.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import compress
from pathlib import Path

import numpy as np
from numpy import ndarray

from sources.clip import Clip, ReadOptions
from sources.csv_parser import Table
from sources.files import InputError, NoRecordingError, check_file_size, read_text
from sources.loading import convert_units
from sources.preprocessing import align_to_recorded_frames, interpolate_streams
from sources.skeleton import LAYOUTS, MEDIAPIPE_JOINTS, link_joints

# Patterns for one word of a column's name.
FIELDS = ("x", "y", "z", "v|vis|visibility|conf|confidence|likelihood|score")
BODY_PART = (
    "nose|eye|ear|mouth|head|neck|chest|thorax|torso|spine[0-9]?|pelvis|collar|clavicle|shoulder"
    "|forearm|arm|elbow|wrist|hand|pinky|index|thumb|hip|thigh|leg|knee|shin|ankle|heel|foot|toe"
)
MODIFIER = "left|right|inner|outer|mid|center|top|base|upper|lower|up|fore|big|small"
FILLER = (
    r"(pose)?(landmarks?)?|l|lm|p|kp|mp|body|joint|(key)?point|norm\w*|coord\w*|pos(ition)?|\d+"
)
NOT_BODY = ".*(hand|finger|face|mesh|iris).*|tip|mcp|cmc|pip|dip|left|right|lh|rh"
SIDED_PART = re.compile(f"(?<![a-z])(left|right|l|r)?({BODY_PART})(left|right|l|r)?(?![a-z])")
METRES_PER_UNIT = {"world|m|met(er|re)s?": 1.0, "cm": 0.01, "mm": 0.001}
SECONDS_PER_UNIT = {
    "s|sec(ond)?s?": 1.0,
    "ms|msecs?|milli.*": 1e-3,
    "us|micro.*": 1e-6,
    "ns|nano.*": 1e-9,
}
EMOTIONS = {  # in HSEmotion's order
    "anger": "anger|angry",
    "contempt": "contempt(uous)?",
    "disgust": "disgust(ed)?",
    "fear": "fear(ful)?",
    "happiness": "happiness|happy|joy",
    "neutral": "neutral",
    "sadness": "sad(ness)?",
    "surprise": "surprised?",
    "valence": "valence",
    "arousal": "arousal",
}
# Patterns for a whole name, its words joined. The first pattern that fits a column wins.
NUMBER = "(number|num|no|nr|id|idx|index)"
POINT = "(pose)?(landmark|lm|joint|keypoint|kp|point|bodypart)"
UNIT = "(in)?(s|secs?|[mun]s|msecs?|(milli|micro|nano)?seconds?|millis)"
STAMP = "(elapsed|unix|epoch|date|capture|system)?(time|timestamp|t|elapsed|epoch|clock)"
ROLES = {
    "frame": [f"(video)?frames?({NUMBER}|count(er)?)?|bodypartscoords"],  # or DeepLabCut's
    "time": [f"(video|frame)time(stamp)?({UNIT})?", f"{STAMP}({UNIT})?(utc)?", f"(?!s$){UNIT}"],
    "landmark": [f"{POINT}name", f"{POINT}{NUMBER}?", "name", "id", NUMBER],
    "group": [f"({POINT})?(type|part|group|kind)"],  # holds pose, world, face, left_hand...
}

SPELLINGS = {frozenset(name.split("_")): name for name in MEDIAPIPE_JOINTS}
OTHER_PARENTS = {  # of joints that the layout lacks
    "head": "neck", "neck": "spine", "left_hand": "left_wrist", "right_hand": "right_wrist",
    "left_foot": "left_ankle", "right_foot": "right_ankle",
}  # fmt: skip
TRUNK_PARENTS = {  # in 3D, where the root is the pelvis and not the nose
    "nose": "neck", "neck": "spine", "left_shoulder": "neck", "right_shoulder": "neck",
    "left_hip": "pelvis", "right_hip": "pelvis",
}  # fmt: skip
HAND_AND_FACE_COUNTS = (21, 42, 468, 478)  # of MediaPipe's other trackers
MAX_FRAMES = 1_000_000  # nine hours at 30 fps
MAX_STEP = 2.5  # in usual steps; uneven times further apart have lost frames between them
ONE_PERSON = "keep one person and one recording in a file"


def read_landmarks(path: Path, options: ReadOptions) -> list[Clip]:
    """Return one clip: 2D from 0 to 1 across the image with y down, or 3D in metres with z up."""
    try:
        with np.errstate(all="ignore"):  # absurd values are refused below, by name
            return [parse_landmarks(path, options)]
    except InputError as error:
        raise type(error)(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None


def parse_landmarks(path: Path, options: ReadOptions) -> Clip:
    table = Table(read_text(path), is_header, "landmarks, such as x0,y0 or nose_x or landmark,x,y")
    names, values, others = read_wide_table(path, table)
    columns, qualifiers = find_body_columns(names, options)
    points = np.c_[values, values[:, 0] * np.nan][:, list(columns.values())]  # (N, J, 4); -1 is NaN

    # Scripts write 0 or -1 for a point that they did not find.
    x, y, z, visibility = points.transpose(2, 0, 1)
    is_lost = np.isnan(x + y) | ((x == y) & np.isin(x, (0, -1)) & ~((z > 0) | (z % 1 > 0)))
    is_tracked = ~is_lost.all(axis=0)  # (J,)
    is_empty = is_lost.all(axis=1)  # (N,)
    if is_empty.all():
        raise InputError("no frame holds a landmark: every row is empty or zero")
    if (visibility > 1.5).any():  # some trackers overshoot a little
        raise InputError(f"visibility reaches {np.nanmax(visibility):g}, expected 0 to 1")
    has_visibility = (visibility > 0).any()  # MediaPipe leaves it at 0 for faces and hands
    visibility[:] = np.nan_to_num(visibility, nan=1).clip(0, 1)
    points[is_lost] = np.nan
    joints = list(compress(columns, is_tracked))

    rows, indices, fps = locate_frames(table.names, others, is_empty, options.fps)
    points = points[rows][:, is_tracked]
    pose, options = select_coordinates(points[..., :3], joints, qualifiers, has_visibility, options)
    clip = Clip(pose, fps, source=str(path), name=path.stem)
    streams = {"visibility": points[..., 3]} if has_visibility else {}
    if emotions := tuple(emotion for emotion in EMOTIONS if emotion in others):
        streams["affect"] = stack_emotions(others, emotions, is_empty)[rows]
        clip.channel_names["affect"] = emotions
    remaining = np.delete(names, [columns[joint][0] for joint in joints])
    if unused := [name for name in remaining if "x" in split_words(name)]:
        clip.notes.append(f"points left out: {', '.join(unused[:4])} ({len(unused)} in all)")
    if options.fps not in (None, fps):
        clip.notes.append("rate taken from the file's frame numbers or times, not only from --fps")
    clip = convert_units(clip.replace_streams(streams), options)
    if joints[0].isdecimal():
        clip.notes.append("its landmarks have no names (--layout names those of a known tracker)")
    else:
        clip = attach_skeleton(clip, joints, options.layout)
    return interpolate_frames(clip, indices, others.get("frame", 0 * is_empty)[rows])


# ---- What the names mean


@cache  # a long table repeats each landmark's name in every frame
def split_words(name: str) -> list[str]:
    """leftWrist_X, 'Left wrist (x)' and LEFT_WRIST.x give [left, wrist, x]; Lwrist, [l, wrist]."""
    name = re.sub("(?<=[a-z])(?=[A-Z])|(?<=[LR])(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"spine\d|left|right|\d{1,9}|[^\W\d_]+", SIDED_PART.sub(r"\1 \2 \3", name))


def match_words(pattern: str, words: Iterable[str]) -> list[str]:
    return [word for word in words if re.fullmatch(pattern, word)]


def find_unit(units: dict[str, float], words: Iterable[str]) -> float | None:
    return next((factor for unit, factor in units.items() if match_words(unit, words)), None)


def find_roles(names: list[str]) -> dict[str, int]:
    """Return the column of each of the ROLES that the header has."""
    joined = ["".join(split_words(name)) for name in names]
    return {
        role: joined.index(name)
        for role, patterns in ROLES.items()
        for pattern in patterns[::-1]
        for name in match_words(pattern, joined)[:1]
    }


def parse_coordinates(names: list[str]) -> Iterator[tuple[int, int, str, tuple[str, ...]]]:
    """Yield each coordinate's column, field (0 to 3), landmark (name, number or "") and qualifiers.

    world_LeftWrist_y has (1, "left_wrist", ("world",)), and face_12_x has (0, "12", ("face",)).
    """
    for column, words in enumerate(map(split_words, names)):
        parts = match_words(BODY_PART, words)
        numbers = match_words(r"\d+", words)
        landmark = str(int(numbers[-1])) if numbers else "_".join(parts)
        known = FILLER
        # left_hand is a body's joint, but left_hand_4 and left_hand_wrist are a hand's landmarks.
        if parts and not ("hand" in parts and parts[1:] + numbers):
            words = [{"l": "left", "r": "right"}.get(word, word) for word in words]
            label = match_words(MODIFIER, words) + parts
            landmark = SPELLINGS.get(frozenset(label), "_".join(label))
            known += f"|{BODY_PART}|{MODIFIER}"
        for field, pattern in enumerate(FIELDS):
            if match_words(pattern, words):
                others = (word for word in words if not re.fullmatch(f"{known}|{pattern}", word))
                yield column, field, landmark, tuple(others)


def is_wide(names: list[str]) -> bool:
    return any(landmark for _, field, landmark, _ in parse_coordinates(names) if field == 0)


def is_header(names: list[str]) -> bool:
    fields = {field for _, field, _, _ in parse_coordinates(names)}
    return fields >= {0, 1} and (is_wide(names) or "landmark" in find_roles(names))


def read_wide_table(path: Path, table: Table) -> tuple[list[str], ndarray, dict]:
    """Return the coordinates' names and values (N, columns), and frame, time and emotions (N,)."""
    roles = find_roles(table.names)
    labels = [roles.pop(role) for role in ("landmark", "group") if role in roles]
    for column, words in enumerate(map(split_words, table.names)):
        for emotion, pattern in EMOTIONS.items():
            if match_words(pattern, words) and roles.setdefault(emotion, column) != column:
                raise InputError(f"two columns hold {emotion}; keep one")
    columns = sorted({column for column, *_ in parse_coordinates(table.names)} - {*roles.values()})
    values, texts = table.read_columns([*columns, *roles.values()], labels)
    names = [table.names[column] for column in columns]
    values, rest = np.hsplit(values, [len(columns)])
    others = {role: cells for role, cells in zip(roles, rest.T) if np.isfinite(cells).any()}
    if is_wide(names):
        return names, values, others

    # Pivot: column x of the rows labelled "nose" becomes column "nose x".
    texts = [" ".join(split_words(text)) for text in texts]
    landmarks, landmark = np.unique_inverse(texts)
    # Without a clock, a frame begins wherever the first landmark recurs.
    clock = others.get("frame", others.get("time", np.cumsum(landmark == landmark[0])))
    _, first_rows, frame = np.unique(clock, return_index=True, return_inverse=True)
    check_file_size(path, 4 * len(first_rows) * len(landmarks) * len(names))
    rows = np.flatnonzero(~np.isin(np.nan_to_num(values), (0, -1)).all(axis=1))  # with a point
    slots = frame[rows], landmark[rows]
    row_of_slot = np.full((len(first_rows), len(landmarks)), -1)
    row_of_slot[slots] = rows
    for row in rows[row_of_slot[slots] != rows]:
        raise InputError(f"landmark {texts[row]} occurs twice at {clock[row]:.15g}; {ONE_PERSON}")
    wide = np.vstack([values, values[0] * np.nan])[row_of_slot]  # (N, landmarks, fields); -1 is NaN
    names = [f"{label} {name}" for label in landmarks for name in names]
    return names, wide.reshape(len(wide), -1), {role: others[role][first_rows] for role in others}


def find_body_columns(names: list[str], options: ReadOptions) -> tuple[dict, tuple[str, ...]]:
    """Return each joint's column for each field (-1 if none), and their qualifiers, such as mm."""
    # Landmarks with the same qualifiers form a set: the image's, the world's, the face's.
    sets: dict = defaultdict(lambda: defaultdict(lambda: [-1] * 4))
    has_hands_or_face = False
    for column, field, landmark, qualifiers in parse_coordinates(names):
        if match_words(NOT_BODY, qualifiers):
            has_hands_or_face = True
        elif landmark:
            fields = sets[qualifiers][landmark]
            if fields[field] >= 0 and landmark == "right_eye_outer":
                # A widely copied list of MediaPipe's names has this slip for right_eye_inner.
                sets[qualifiers]["right_eye_inner"][field] = fields[field]
            elif fields[field] >= 0 and field < 3:
                raise InputError(f"{names[column]!r} repeats a landmark; {ONE_PERSON}")
            fields[field] = column

    def rank_set(key: tuple[str, ...]) -> tuple:
        """If a file has both, --up selects its 3D landmarks."""
        is_3d = bool(options.up and not options.image_size)
        return bool(find_unit(METRES_PER_UNIT, key)) == is_3d, not key, len(sets[key])

    best, *rivals = sorted(sets, key=rank_set, reverse=True) or [()]
    if rivals and rank_set(rivals[0]) == rank_set(best):
        raise InputError(f"has two sets of landmarks, {best} and {rivals[0]}; keep one")
    if has_hands_or_face and not match_words("(?!.*(wrist|thumb|index|pinky)).*", sets[best]):
        raise NoRecordingError("names no body landmarks; those of hands and faces are not read")
    columns = name_landmarks(sets[best], options.layout)
    for joint, fields in columns.items():
        if min(fields[:2]) < 0:
            raise InputError(f"lacks x or y of landmark {joint}")
    return columns, best


def name_landmarks(columns: dict, layout: str | None) -> dict[str, list[int]]:
    """Key `columns` by joint name, in the layout's order. Numbers of no known layout remain."""
    joints = LAYOUTS[layout or "mediapipe"][0]
    if named := match_words(r"\D.*", columns):
        # --layout also says that the file's other joints are to be left out.
        order = joints if layout and set(joints) & set(named) else (*joints, *named)
        return {joint: columns[joint] for joint in order if joint in columns}
    numbers = sorted(columns, key=int)
    count = len(columns)
    first, last = int(numbers[0]), int(numbers[-1])
    span = f"landmarks {first} to {last}"
    if first > 1 or last - first >= count:  # a subset, such as 0, 11, 12
        if first == 1 or last >= len(joints):
            raise InputError(f"{span} may count from 0 or from 1, in any layout; name them")
        first = 0
    elif count in HAND_AND_FACE_COUNTS:
        raise NoRecordingError(f"{span} are as many as a hand's or a face's; name a body's")
    elif not layout and count < len(joints):
        return {number: columns[number] for number in numbers}
    # MediaPipe's may stop after its upper body, or go on with hands and a face.
    elif count != len(joints) and not (layout == "mediapipe" and count >= 23):
        raise InputError(f"{span} are not a layout's {len(joints)}; name them, or pass --layout")
    return {joint: columns[str(i)] for i, joint in enumerate(joints, first) if str(i) in columns}


def stack_emotions(others: dict, emotions: tuple[str, ...], is_empty: ndarray) -> ndarray:
    """Return (N, A), with NaN in the frames that show nobody, or have zeros for no face."""
    affect = np.column_stack([others[emotion] for emotion in emotions])
    probabilities = affect[:, : len({*emotions} - {"valence", "arousal"})]  # a view
    affect[is_empty | (~affect.any(axis=1) & (probabilities.shape[1] > 2))] = np.nan
    if (abs(probabilities.sum(axis=1) - 100) < 5).sum() > np.isfinite(affect[:, 0]).sum() / 2:
        probabilities /= 100  # per cent, as DeepFace writes them
    return affect


# ---- Space


def select_coordinates(
    pose: ndarray,
    joints: list[str],
    qualifiers: tuple[str, ...],
    has_visibility: bool,
    options: ReadOptions,
) -> tuple[ndarray, ReadOptions]:
    """Return `pose` (N, J, 3) with or without z, and `options` plus what the names state.

    A z column makes a table 3D, with two exceptions. --image-size says that it is an image's. And
    MediaPipe saves a rough depth with its image landmarks, so its tables need --up or a unit.
    """
    metres = find_unit(METRES_PER_UNIT, qualifiers)
    has_z = np.isfinite(pose[..., 2]).any(axis=0)
    is_mediapipe = has_visibility or len(joints) == 33
    is_3d = metres or (has_z.any() and not options.image_size and (options.up or not is_mediapipe))
    if is_3d and not has_z.all():
        raise InputError(f"is 3D, but has no z of {joints[has_z.argmin()]}")

    # The values only refuse, and only what no flag has settled.
    tops = pose[:, np.isin(joints, match_words("nose|head|.*shoulder", joints)[:1])]
    bottoms = pose[:, np.isin(joints, match_words(".*(hip|ankle|foot)", joints)[-1:])]
    x, y, z = np.nansum(tops - bottoms, axis=(0, 1))  # the body's direction; 0 without such joints
    if is_3d:
        is_in_image = (abs(pose[..., :2] - 0.5) < 0.5).all(axis=2).mean() > 0.5
        is_doubtful = is_in_image and not (metres or options.up)
    else:
        if y > max(abs(x), z) and not options.up:
            raise InputError(
                "the body is upside down; pass --up y if y points up, or else --up -y "
                "(and --image-size WxH, if it is in an image)"
            )
        is_in_room = z > 2 * np.hypot(x, y) or (pose[..., 1] < 0).mean() > 0.25
        is_doubtful = is_in_room and not options.image_size
    if is_doubtful:
        hint = "--up (-y for MediaPipe's world) or --image-size WxH"
        raise InputError(f"may be 2D or 3D; pass {hint}")
    up = options.up or ("-y" if "world" in qualifiers else None)  # MediaPipe's world has y down
    return pose[..., : 3 if is_3d else 2], replace(options, scale=options.scale or metres, up=up)


def attach_skeleton(clip: Clip, joints: list[str], layout: str | None) -> Clip:
    """Name the joints and link each to its nearest ancestor. In 3D, add the pelvis as the root."""
    names, parents = LAYOUTS[layout or "mediapipe"]
    links = OTHER_PARENTS | {name: names[i] for name, i in zip(names, parents) if i >= 0}
    streams = clip.get_streams()
    is_hip = np.isin(joints, ("left_hip", "right_hip"))
    if clip.is_3d and is_hip.sum() == 2:
        is_kept = ~np.isin(joints, ("mid_hip", "pelvis"))
        for key in streams.keys() & {"pose", "visibility"}:
            pelvis = streams[key][:, is_hip].mean(axis=1, keepdims=True)
            streams[key] = np.hstack([pelvis, streams[key][:, is_kept]])
        joints = ["pelvis", *compress(joints, is_kept)]
        links = links | TRUNK_PARENTS
        links = dict.fromkeys([*joints[1:], "spine", "mid_hip"], "pelvis") | links
    clip.joints = tuple(joints)
    clip.parents = link_joints(joints, links)
    return clip.replace_streams(streams)


# ---- Time


def locate_frames(
    header: list[str], others: dict[str, ndarray], is_empty: ndarray, fps: float | None
) -> tuple[ndarray, ndarray, float]:
    """Return the rows in order of time, each one's index on a regular grid, and the grid's rate."""
    is_kept = np.ones_like(is_empty)
    for role in others.keys() & {"frame", "time"}:
        clock = others[role]
        if np.isnan(clock[~is_empty]).any():
            raise InputError(f"a row has landmarks but no {role}")
        # A lost frame's clock may be empty or 0. A real 0 comes first, and never on a Unix clock.
        is_start = (clock == 0) & (np.fmax.accumulate(clock) == 0) & (np.nanmax(clock) < 1e9)
        is_kept &= ~is_empty | (clock > 0) | is_start
    frames = others.get("frame", is_kept.cumsum())
    rows = np.flatnonzero(is_kept)[frames[is_kept].argsort()]
    steps = np.diff(frames[rows])
    for row in rows[1:][(steps == 0) | (steps % 1 > 0) | (steps > 2**53)]:
        raise InputError(f"frame {frames[row]:.15g} occurs twice or is not whole; {ONE_PERSON}")
    stride = np.gcd.reduce(steps.astype(int)) if len(steps) > 1 else 1  # if it has every nth frame
    indices = np.append(0, steps.cumsum()) / stride

    cause = "has no column named time, timestamp or clock"
    if "time" in others and len(rows) > 1:
        times = others["time"][rows]
        name = header[find_roles(header)["time"]]
        steps = np.diff(times)
        cause = f"{name!r} gives no frame rate"
        if steps.min() >= 0 and (steps == 0).mean() <= 0.25:
            timed_indices, period = fit_period(times - times[0], [indices] * ("frame" in others))
            # Without a unit, fractions are seconds. Larger steps may count frames, unless they give
            # a camera's rate, from 1 to 125 fps, which one unit at most does.
            stated = find_unit(SECONDS_PER_UNIT, split_words(name)) or float(period < 1)
            for unit in [stated] if stated else SECONDS_PER_UNIT.values():
                rate = round(1 / (period * unit), 3)
                if 1 < rate < (2000 if stated else 125):
                    if fps and not stated and abs(rate / fps - 1) > 0.1:
                        found = f"{name!r} suggests {rate:g} fps, but --fps is {fps:g}"
                        raise InputError(f"{found}; omit --fps, or name it time_ms or frame")
                    return rows, timed_indices, rate
        # Frame numbers, or a clock of whole seconds, still give the order.
        elif "frame" not in others and {*steps} - {0, 1}:
            raise InputError(f"{name!r} must increase at frame {steps.argmin() + 2}; {ONE_PERSON}")
    if not fps:
        raise InputError(f"{cause}; pass --fps, or name a column for its unit, such as time_ms")
    return rows, indices, fps / stride


def fit_period(times: ndarray, candidates: list[ndarray]) -> tuple[ndarray, float]:
    """Return each time's grid index, whole unless the times are uneven, and the grid's period.

    `candidates` holds the indices that the file's frame numbers give, if it has any.
    """
    steps = np.diff(times)
    # The median finds the usual step; the mean around it undoes rounding (33, 33, 34 ms).
    usual = steps[steps <= 1.6 * np.quantile(steps[steps > 0], 0.5, method="lower")].mean()
    counted = np.append(0, np.rint(steps / usual).clip(1, MAX_FRAMES).cumsum())
    # Steady times lie within half a period of a line through whole indices, of slope `period`.
    for candidate in *candidates, counted:
        period, start = np.polyfit(candidate, times, 1)
        if abs(start + period * candidate - times).max() < period / 2:
            return candidate, period
    period = steps[steps <= MAX_STEP * np.quantile(steps, 0.75)].mean()  # pauses apart
    return times / period, period


def interpolate_frames(clip: Clip, indices: ndarray, frames: ndarray) -> Clip:
    """Go from N recorded frames at `indices` to T regular ones. `frames` are the file's numbers."""
    # The rows that exist bound the grid, whatever their frame numbers or times claim.
    limit = min(10 * len(clip) + 20_000, MAX_FRAMES)
    cause = f"spans over {limit} frames; correct invalid timestamps or frame numbers, or split it"
    clip.require(indices[-1] < limit, cause)
    grid, is_between = align_to_recorded_frames(np.arange(int(indices[-1] + 1e-6) + 1.0), indices)
    before = np.searchsorted(indices, grid, side="right") - 1
    after = np.minimum(before + 1, len(clip) - 1)
    span = indices[after] - indices[before]
    is_gap = span > (MAX_STEP if (indices % 1).any() else 1)
    is_gap |= frames[after] - frames[before] > min(np.diff(frames), default=0)
    weight = np.where(is_gap, np.nan, (grid - indices[before]) / span)
    streams = interpolate_streams(clip, before, after, np.where(is_between, weight, 0))
    is_between = is_between & ~is_gap
    if is_between.any():
        streams["interpolated"] = is_between[:, None]
        clip.notes.append("uneven times interpolated to a regular rate")
    return clip.replace_streams(streams)
