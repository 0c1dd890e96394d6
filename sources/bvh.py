"""Read a BVH file as a clip: parse it, run forward kinematics, and convert to metres with z up.

BVH states no unit, no up axis and no forward direction, so these are found from the body and
reported. The hierarchy decides wherever it can, so that all files of one skeleton agree.
"""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_letters
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from sources.clip import Clip, ReadOptions
from sources.files import InputError, check_file_size, convert_errors, read_text
from sources.skeleton import (
    AXES,
    find_nearest_axis,
    find_side_pairs,
    get_up_rotation,
    normalize_vectors,
    subsample_frames,
)

MOTION = re.compile(r"(?i)MOTION\s+Frames\s*:\s*(\d{1,18})\s+Frame\s*Time\s*:\s*(\S+)")
# One joint up to its children, and the braces that close after it.
JOINT = re.compile(
    r"(?i)(?:(?:ROOT|JOINT)\b([^{\r\n]{0,200})|End\s*Site\b[^{\r\n]*+)\s*+\{"
    r"\s*OFFSET\s+([^\s}]+)\s+([^\s}]+)\s+([^\s}]+)"
    r"\s*(?:CHANNELS\s+\d+((?:\s+[XYZ](?:position|rotation))*))?([\s}]*)"
)
USUAL_RATES = (24, 25, 30, 50, 60, 90, 100, 120, 240)
MAX_JOINTS = 1000  # a body with fingers and a face has about 200
MAX_HEADER = 2**21  # characters
MAX_NUMBER = 1e9
BLOCK_ROWS = 256  # parsed at once: few enough for the CPU's cache
ADULT_ANKLE_TO_HEAD = 1.5  # metres along the bones, by way of the pelvis
ADULT_REACH = 1.15  # from the pelvis to the farthest joint, where head or feet are not named
MAX_STRETCH = 0.15  # metres by which position channels may change a bone


class Joint(NamedTuple):
    name: str  # empty for an End Site
    lineage: list[int]  # the joints from the root to this one
    offset: list[float]  # from the parent, in its frame
    channels: dict[str, int]  # such as "xrotation": its column in the motion, in the file's order


@dataclass
class Rig:
    """The part of the hierarchy that goes into the clip, with the pelvis as joint 0."""

    indices: list[int]  # in the file
    names: list[str]
    parents: list[int]
    ancestors: ndarray  # (J, J): row j marks joint j and those above it, but not the pelvis
    rest: ndarray  # (J, 3) the pose that the OFFSETs alone give
    head: int  # 0 if no joint has that name
    feet: list[int]


def read_bvh(path: Path, options: ReadOptions) -> list[Clip]:
    """Return one clip. Without `options.scale`, the bones are scaled to an adult's."""
    joints, values, fps = parse_bvh(path)
    check_file_size(path, len(values) * len(joints) * 12)  # bytes of the positions to come
    rig = find_rig(joints)
    pose, head_axes = compute_kinematics(joints, values, rig.indices[rig.head])
    tracked = np.flatnonzero(np.isfinite(values.sum(axis=1)))
    if not len(tracked):
        raise InputError(f"{path}: every frame holds NaN")
    pose = pose[:, rig.indices]  # (T, J, 3)

    adult_scale = measure_scale(path, pose[subsample_frames(tracked)], rig) or options.scale
    if not adult_scale:
        raise InputError(f"{path}: the bones have no length to take a size from; pass --scale")
    # A calibration pose is held for a few seconds at most.
    start = count_calibration_frames(pose[tracked[: 10 + int(5 * fps)]] * adult_scale)
    sample = subsample_frames(tracked[start:])
    first = tracked[start] if start else 0
    up = options.up or find_up_axis(path, pose[sample] * adult_scale, rig)
    nose = find_nose_axis(pose[sample], head_axes[sample], rig)
    notes = {
        "BVH states no unit: bones scaled to an adult's (--scale sets the unit)": not options.scale,
        "opening calibration pose dropped": start,
        f"BVH's {up} axis taken as up": True,
        "no gaze in BVH: the head's forward direction is its stand-in": nose,
    }
    rotation = get_up_rotation(up)
    pose = pose[first:]
    clip = Clip(
        (pose.reshape(-1, 3) @ (rotation * (options.scale or adult_scale))).reshape(pose.shape),
        fps,
        head=np.einsum("a,tac->tc", AXES[nose], head_axes[first:]) @ rotation if nose else None,
        parents=tuple(rig.parents),
        joints=tuple(rig.names),
        source=str(path),
        name=path.stem,
        notes=[note for note in notes if notes[note]],
    )
    return [clip]


# ---- What the file states


def parse_bvh(path: Path) -> tuple[list[Joint], ndarray, float]:
    """Return the joints, the motion (T, channels) and the frame rate."""
    text = read_text(path)
    with convert_errors(f"{path}: truncated or damaged", ValueError):
        header = re.match(r"(?i)\s*HIERARCHY\s+", text)
        motion = MOTION.search(text, 0, MAX_HEADER)
        if not (header and motion):
            raise ValueError("expected UTF-8 text with HIERARCHY, MOTION, Frames and Frame Time")
        joints, width = parse_hierarchy(text[header.end() : motion.start()])
        period = float(motion[2])
        if not 1 / 2000 <= period <= 1:
            raise ValueError(f"Frame Time must be from 0.0005 to 1 seconds, not {period:g}")
        rows = [row for row in text[motion.end() :].splitlines() if row and not row.isspace()]
        if len(rows) < max(int(motion[1]), 1):
            raise ValueError(f"it states {motion[1]} frames and holds {len(rows)}")
        blocks = [parse_motion(rows, start, width) for start in range(0, len(rows), BLOCK_ROWS)]
    # 0.033 means 30 fps, not 30.3: a usual rate wins if it explains the printed digits.
    tolerance = min(10.0 ** -len(motion[2].partition(".")[2]), 0.021 * period)
    fps = next((rate for rate in USUAL_RATES if abs(1 / rate - period) < tolerance), 1 / period)
    return joints, np.concatenate(blocks), fps


def parse_hierarchy(text: str) -> tuple[list[Joint], int]:
    """Return the joints, and how many channels they have in all."""
    joints: list[Joint] = []
    lineage: list[int] = []  # the joints whose braces are open
    position = width = 0
    while lineage or not joints:
        match = JOINT.match(text, position)
        if not match:
            found = " ".join(text[position : position + 100].split())
            raise ValueError(f"expected a joint with OFFSET and CHANNELS, found {found!r}")
        name, *offset, channels, closing = match.groups("")
        lineage.append(len(joints))
        columns = {channel: i for i, channel in enumerate(channels.lower().split(), width)}
        joints.append(Joint(" ".join(name.split()), lineage, list(map(float, offset)), columns))
        if len(joints) > MAX_JOINTS or not np.abs(joints[-1].offset).max() < MAX_NUMBER:
            raise ValueError(f"it exceeds {MAX_JOINTS} joints, or has a huge OFFSET")
        lineage = lineage[: max(len(lineage) - closing.count("}"), 0)]
        position = match.end()
        width += len(columns)
    if position < len(text):
        raise ValueError("text follows the ROOT's closing brace; export one body to each file")
    return joints, width


def parse_motion(rows: list[str], start: int, width: int) -> ndarray:
    """Return the block of `rows` from `start` as (frames, width)."""
    block = rows[start : start + BLOCK_ROWS]
    with suppress(ValueError):
        values = parse_rows(block)
        if values.shape[1] == width and not (abs(values) >= MAX_NUMBER).any():  # NaN is lost
            return values.astype(np.float32)
    raise ValueError(f"a frame from {start + 1} to {start + len(block)} is not {width} numbers")


def parse_rows(rows: list[str]) -> ndarray:
    """np.loadtxt(rows). It reads integers twice as fast, so -1.25 is read as -125 / 10^2."""
    text = "\n".join([*rows, ""]).encode()
    codes = np.frombuffer(text, np.uint8)
    # Most exporters give every number as many decimals: each point is equally far from a blank.
    decimals = len(rows[0].split()[0].partition(".")[2])
    is_blank = codes <= ord(" ")
    is_last_digit = is_blank[1:] > is_blank[:-1]
    is_point = codes[: -decimals - 1] == ord(".")
    is_fixed_point = 0 < decimals < 10 and (is_last_digit[decimals:] == is_point).all()
    if is_fixed_point and codes.max() <= ord("9"):
        digits = io.BytesIO(text.translate(None, b"."))
        return np.loadtxt(digits, np.int64, comments=None, ndmin=2) / 10.0**decimals
    return np.loadtxt(rows, comments=None, ndmin=2)


def compute_kinematics(joints: list[Joint], values: ndarray, head: int) -> tuple[ndarray, ndarray]:
    """Return all positions (T, J, 3), and the x, y and z axes of joint `head` as rows (T, 3, 3)."""
    table = np.ascontiguousarray(values.T)  # (channels, T): each step works on all frames at once
    angles = table * np.float32(np.pi / 180)
    cos, sin = np.cos(angles), np.sin(angles)
    positions = np.zeros((len(joints) + 1, 3, len(values)), np.float32)  # index -1 is the origin
    # For each joint, the columns of its rotation matrix R, each (3, T).
    axes = {-1: list(np.eye(3, dtype=np.float32)[:, :, None] + positions[-1])}
    for index, (_, lineage, offset, channels) in enumerate(joints):
        # p = p_parent + R_parent offset, where a position channel replaces that part of OFFSET
        parent = [-1, *lineage][-2]
        columns = axes[index] = list(axes[parent])
        positions[index] = positions[parent]
        for axis, column, step in zip("xyz", columns, offset):
            channel = f"{axis}position"
            if channel in channels:
                positions[index] += column * table[channels[channel]]
            elif step:
                positions[index] += column * step
        # R = R_parent R_first R_second R_third. A rotation about an axis mixes the other columns.
        for channel, row in channels.items():
            if "rotation" in channel:
                i = "zxy".index(channel[0])  # the two other axes, in cyclic order
                j = (i + 1) % 3
                a, b = columns[i], columns[j]
                columns[i] = cos[row] * a + sin[row] * b
                columns[j] = cos[row] * b - sin[row] * a
    return positions[:-1].transpose(2, 0, 1), np.transpose(axes[head], (2, 0, 1))


# ---- What it does not state


def find_rig(joints: list[Joint]) -> Rig:
    """Leave out the joints above the pelvis, and End Sites of length 0."""
    prefix = joints[0].name.rstrip(ascii_letters)  # "Football_" does not make every joint a foot
    labels = [joint.name.removeprefix(prefix).rpartition(":")[2].lower() for joint in joints]
    ancestors = np.zeros((len(joints), len(joints)), bool)
    for index, joint in enumerate(joints):
        ancestors[index, joint.lineage] = True

    def find_named(pattern: str) -> list[int]:
        """Return the joints with such a name, less those below another: Head, not HeadTop."""
        found = [index for index, label in enumerate(labels) if re.search(pattern, label)]
        return [index for index in found if ancestors[index, found].sum() == 1]

    # The pelvis carries the head, the feet and most other joints. If its name does not tell, it is
    # the last joint with position channels before the tree first branches.
    heads = find_named("head")
    feet = find_named("foot|ankle")
    sizes = ancestors.sum(axis=0)
    hips = [
        index
        for index in find_named("(hips?|pelvis)$")
        if 2 * sizes[index] > len(joints)
        and all(ancestors[part, index].any() for part in (heads, feet) if part)
    ]
    trunk = np.flatnonzero(ancestors[sizes == 1].all(axis=0)).tolist()  # above every leaf
    movable = [index for index in trunk if "xposition" in joints[index].channels]
    root = hips[0] if hips else max(movable, default=0)

    below = range(root + 1, root + sizes[root])  # a subtree is contiguous
    kept = [root] + [i for i in below if joints[i].name or any(joints[i].offset) or sizes[i] > 1]
    parents = [-1] + [kept.index(joints[index].lineage[-2]) for index in kept[1:]]
    # End Sites and repeated names borrow their parent's name, and so its side: LeftHand_end.
    stated = [joints[index].name for index in kept]
    names = list[str]()
    for name, parent in zip(stated, parents):
        if parent >= 0 and (not name or stated.count(name) > 1):
            name = f"{names[parent]}_{name or 'end'}"
        while name in names:
            name += "_"
        names.append(name)
    ancestors[:, root] = False
    ancestors = ancestors[np.ix_(kept, kept)]
    heads, feet = ([kept.index(index) for index in part if index in kept] for part in (heads, feet))
    rest = ancestors @ [joints[index].offset for index in kept]
    return Rig(kept, names, parents, ancestors, rest, min(heads, default=0), feet)


def measure_scale(path: Path, pose: ndarray, rig: Rig) -> float:
    """Return the metres per unit that make the bones an adult's, or 0. Refuse stretched bones."""

    def measure_bones(points: ndarray) -> ndarray:
        return np.linalg.norm(points - points[..., [0, *rig.parents[1:]], :], axis=-1)  # (..., J)

    def get_scale(lengths: ndarray) -> float:
        reach = rig.ancestors @ lengths.astype(float)  # along the bones: a rest pose need not stand
        metres = ADULT_REACH
        units = reach.max()
        if rig.feet and rig.head:
            metres = ADULT_ANKLE_TO_HEAD
            units = reach[rig.feet].mean() + reach[rig.head]
        return float(metres / units) if units > 1e-6 else 0

    lengths = measure_bones(pose)
    stated = measure_bones(rig.rest)
    usual = np.median(lengths, axis=0)
    short, long = np.percentile(lengths, [5, 95], axis=0)
    scale = get_scale(usual)
    excess = (usual * scale - stated * get_scale(stated)) * (stated > 0)
    errors = np.maximum((long - short) * scale, abs(excess))  # (J,) metres
    if rig.head:  # a prop may move freely, so where names allow it only spine and limbs are judged
        tips = [*np.ravel(find_side_pairs(rig.names)), *rig.feet, rig.head]
        errors *= rig.ancestors[tips].any(axis=0)
    joint = errors.argmax()
    if errors[joint] > MAX_STRETCH:
        raise InputError(
            f"{path}: the bone to {rig.names[joint]!r} has OFFSET {stated[joint]:.3g} but reaches "
            f"{long[joint]:.3g}: its channels may hold world positions or zeros; export rotations"
        )
    return scale


def count_calibration_frames(pose: ndarray) -> int:
    """Count the opening frames that hold a pose (or two) from which the body jumps into motion."""
    steps = np.linalg.norm(np.diff(pose, axis=0), axis=2).max(axis=1)  # the fastest joint's, metres
    count = 0
    for frame in np.flatnonzero(steps > 1e-4)[:2]:
        following = steps[frame + 1 : frame + 11]
        if len(following) < 3 or steps[frame] < max(0.2, 5 * np.median(following)):
            break
        count = int(frame) + 1
    return count


def find_standing_axis(rig: Rig) -> str:
    """Return the axis along which the rest pose has the head up and every foot down, or ""."""
    limbs = normalize_vectors(np.vstack([-rig.rest[rig.feet], rig.rest[rig.head]]))
    limbs = limbs[limbs.any(axis=1)]  # without a head, that row is the pelvis's: zero
    return next((name for name in AXES if min(limbs @ AXES[name], default=0) > 0.7), "")


def find_up_axis(path: Path, pose: ndarray, rig: Rig) -> str:
    """Return BVH's usual y, or z if the rest pose stands that way. `pose` is in metres.

    A body that points along another axis throughout is lying down, unless the rest pose, the floor
    or the distance travelled say that this axis is up.
    """
    standing = find_standing_axis(rig)
    usual = "z" if standing == "z" else "y"
    along = normalize_vectors(pose[:, rig.head] - pose[:, rig.feet or [0]].mean(axis=1))  # (T, 3)
    posed = find_nearest_axis(along.mean(axis=0))
    heights = pose[:, 0] @ AXES[usual]  # of the pelvis
    is_inverted = posed == f"-{usual}"
    is_sunk = np.median(heights) <= 0.03
    is_lying = np.median(heights) < 0.4 and not (is_sunk or is_inverted)
    if posed == standing and not (is_lying and np.ptp(heights) < 0.3):
        return posed
    if max(along @ AXES[usual]) >= 0.9 or np.median(along @ AXES[posed]) <= 0.9:
        return usual
    is_on_floor = abs(np.median((pose @ AXES[posed]).min(axis=1))) < 0.15
    if np.ptp(heights) > 1.5 or (is_on_floor and not is_lying) or (is_inverted and is_sunk):
        return posed
    if is_sunk:
        raise InputError(f"{path}: pass --up {usual} if it lies, --up={posed} if it stands")
    return usual


def compute_facing(pose: ndarray, rig: Rig) -> ndarray:
    """Return where the body faces (T, 3): left x up, at the pair nearest to the head; or 0."""
    pairs = [(i, j) for i, j in find_side_pairs(rig.names) if any(rig.rest[i] != rig.rest[j])]
    shared = rig.ancestors @ rig.ancestors[rig.head].astype(int)  # (J,) ancestors shared with it
    left, right = max(pairs, key=lambda pair: shared[pair[0]], default=(0, 0))
    across = pose[:, left] - pose[:, right]
    up = pose[:, rig.head] - pose[:, 0]
    return normalize_vectors(np.cross(across, up))


def find_nose_axis(pose: ndarray, head_axes: ndarray, rig: Rig) -> str:
    """Return which of the head's own six axis directions is its nose, or "" if nothing tells."""
    # At rest the head's axes are the world's, so the OFFSETs tell: the same in every take.
    nose = compute_facing(rig.rest[None], rig)[0]
    if "x" in (find_standing_axis(rig) or "x"):
        # A rig laid out along x may twist the neck by a quarter or half turn, which no person keeps
        # up. Then the nose is the axis that on average points where the moving body faces.
        posed = np.einsum("tac,tc->a", head_axes, compute_facing(pose, rig)) / len(pose)
        if not nose.any() or posed @ AXES[find_nearest_axis(nose)] < 0.2:
            nose = posed
    return find_nearest_axis(nose) if nose.any() else ""


def match_end_sites(
    clip: Clip, joints: tuple[str, ...] | None, parents: tuple[int, ...] | None
) -> Clip:
    """Return the clip on this skeleton if the two differ only in End Sites, or else unchanged.

    Reading leaves out an End Site of length 0, so one that is missing lies on its joint.
    """
    current, other = clip.joints or (), joints or ()
    names = [name if name in current else name.removesuffix("_end") for name in other]
    extra = set(current) ^ set(other)
    if not (extra and all(name.endswith("_end") for name in extra) and set(names) <= set(current)):
        return clip
    indices = [current.index(name) for name in names]
    return replace(clip, pose=clip.pose[:, indices], joints=joints, parents=parents)


def unify_end_sites(clips: list[Clip]) -> list[Clip]:
    """Give clips that differ only in End Sites the skeleton of the one with the fewest joints."""
    smallest = min(clips, key=lambda clip: clip.pose.shape[1])
    return [match_end_sites(clip, smallest.joints, smallest.parents) for clip in clips]
