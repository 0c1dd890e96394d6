"""Read CMU's motion capture as published: a skeleton, 01.asf, and motions such as 01_01.amc."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from sources.clip import Clip, ReadOptions
from sources.files import InputError, convert_errors, read_text
from sources.skeleton import AXES, get_up_rotation

# The files state no rate. CMU's index lists these motions at 60 Hz, and all others at 120.
CMU_NAME = r"(\d\d|1[0-4]\d)_\d{2,3}"
CMU_60_HZ = r"(33|34|42|60|61|62|74|75|77|79|80|87|88|89)_\d+|84_(?!09)\d+|136_19"
INCH = 0.0254
JOINTS = {  # each bone that is kept, after its parent, and the joint at its far end
    "root": "pelvis",
    "lhipjoint": "left_hip", "lfemur": "left_knee", "ltibia": "left_ankle", "lfoot": "left_toe",
    "rhipjoint": "right_hip", "rfemur": "right_knee", "rtibia": "right_ankle", "rfoot": "right_toe",
    "lowerback": "spine1", "upperback": "spine2", "thorax": "chest",
    "lowerneck": "neck", "upperneck": "head", "head": "head_top",
    "lclavicle": "left_shoulder", "lhumerus": "left_elbow", "lradius": "left_wrist",
    "rclavicle": "right_shoulder", "rhumerus": "right_elbow", "rradius": "right_wrist",
}  # fmt: skip
PARENTS = (-1, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11, 12, 13, 11, 15, 16, 11, 18, 19)
BONES = list(JOINTS)
HIERARCHY = list(zip(BONES, PARENTS))[1:]  # each bone below the root, and its parent's index


class Bone(NamedTuple):
    offset: ndarray  # (3,) from its parent's end to its own, at rest; the root's `position`
    axes: ndarray  # (3, 3) those about which it rotates; the root's `orientation`
    channels: list[str]  # such as rx, rz


def read_amc(path: Path, options: ReadOptions) -> list[Clip]:
    subject = path.stem.split("_")[0]
    asf = path.with_name(subject + (".ASF" if path.suffix.isupper() else ".asf"))
    if not asf.is_file():
        raise InputError(f"{path}: its skeleton, {asf.name}, must be in the same directory")
    if not (options.fps or re.fullmatch(CMU_NAME, path.stem)):
        raise InputError(f"{path}: AMC states no rate, and this is not a name of CMU's; pass --fps")
    skeleton, text = (re.sub("#.*", "", read_text(file).lower()) for file in (asf, path))
    cause = "truncated, damaged or not of CMU's skeleton"
    errors = LookupError, ValueError, ArithmeticError
    with convert_errors(f"{asf}: {cause}", *errors):
        bones, metres = parse_asf(skeleton)
    with convert_errors(f"{path}: {cause}", *errors):
        pose, head = compute_kinematics(bones, parse_amc(text, bones))
    rotation = get_up_rotation(options.up or "y")
    clip = Clip(
        pose @ rotation * (options.scale or metres),
        options.fps or (60 if re.fullmatch(CMU_60_HZ, path.stem) else 120),
        head=head @ rotation,
        parents=PARENTS,
        joints=tuple(JOINTS.values()),
        source=str(path),
        name=path.stem,
        subject=subject,
        notes=[
            "CMU: one person may have several subject numbers, and so be in several splits",
            "AMC states no rate: it is --fps, or else CMU's index gives it by the file's name",
        ],
    )
    return [clip]


def parse_fields(block: str) -> dict[str, list[str]]:
    return {words[0]: words[1:] for words in map(str.split, block.splitlines()) if words}


def parse_asf(text: str) -> tuple[dict[str, Bone], float]:
    """Return the bones, and the metres per unit."""
    sections = dict(re.findall(r"(?m)^:(\w+)([^:]*)", text))
    units, root, children = (parse_fields(sections[key]) for key in ("units", "root", "hierarchy"))
    if units["angle"] != ["deg"] or "".join(root["order"][:3]) != "txtytz":
        raise ValueError("expected angles in degrees, and a root whose order begins with TX TY TZ")
    for name, parent in HIERARCHY:
        if name not in children[BONES[parent]]:
            raise ValueError(f"{name} has another parent")

    def parse_bone(offset: list[str], length: str, axis: list[str], channels: list[str]) -> Bone:
        *angles, order = axis  # the angles are those about x, y and z, whatever their order
        degrees = np.array([angles["xyz".index(letter)] for letter in order], float)
        vector = np.array(offset, float).reshape(3) * float(length)
        return Bone(vector, compose_rotations(order, degrees), channels)

    fields = root["position"], "1", root["orientation"] + root["axis"], root["order"]
    bones = {"root": parse_bone(*fields)}
    for bone in map(parse_fields, sections["bonedata"].split("begin")[1:]):
        fields = bone["direction"], bone["length"][0], bone["axis"], bone.get("dof", [])
        bones[bone["name"][0]] = parse_bone(*fields)
    return {name: bones[name] for name in JOINTS} | bones, INCH / float(units["length"][0])


def parse_amc(text: str, bones: dict[str, Bone]) -> dict[str, ndarray]:
    """Return each bone's (T, channels). A frame is its number, then each bone's name and values."""
    header, *frames = re.split(r"(?m)^(?=[ \t]*\d)", text, maxsplit=1)
    words = "".join(frames).split()
    counts = {name: len(bone.channels) for name, bone in bones.items() if bone.channels}
    width = 1 + len(counts) + sum(counts.values())  # words in a frame
    if ":radians" in header or not words or len(words) % width or not text.endswith("\n"):
        raise ValueError(f"expected whole frames of {len(counts)} bones, in degrees")
    if any(np.diff(np.array(words[::width], int)) != 1):
        raise ValueError("its frame numbers do not increase by 1")
    motion = {}
    column = 1
    while column < width:
        name = words[column]
        if name not in counts or set(words[column::width]) != {name}:
            raise ValueError(f"{name[:20]!r} is no bone, or is not in every frame")
        values = [words[column + 1 + channel :: width] for channel in range(counts.pop(name))]
        motion[name] = np.asarray_chkfinite(values, float).T
        column += 1 + len(values)
    return motion


def compose_rotations(channels: Iterable[str], degrees: ndarray) -> ndarray:
    """Rotate about each fixed axis in order: (..., channels) to matrices (..., 3, 3)."""
    matrix = identity = np.eye(3)
    for channel, angle in zip(channels, np.radians(degrees).T[..., None, None]):
        # Rodrigues: R = I + sin(a) K + (1 - cos(a)) K^2, where K v = axis x v
        cross = np.cross(identity, AXES[channel.removeprefix("r")])
        matrix = (identity + np.sin(angle) * cross + (1 - np.cos(angle)) * (cross @ cross)) @ matrix
    return matrix


def compute_kinematics(
    bones: dict[str, Bone], motion: dict[str, ndarray]
) -> tuple[ndarray, ndarray]:
    """Return the joints (T, J, 3) and the head's direction (T, 3), in the file's units and axes."""
    # The root's `position` and `orientation` move the whole motion rigidly.
    origin, orientation, channels = bones["root"]
    positions = [origin + motion["root"][:, :3] @ orientation.T]
    rotations = [orientation @ compose_rotations(channels[3:], motion["root"][:, 3:])]
    for name, parent in HIERARCHY:
        # R = R_parent C M C^T, where C holds the bone's axes and M its motion
        offset, axes, channels = bones[name]
        local = compose_rotations(channels, motion.get(name, np.empty(0)))  # I without channels
        rotations.append(rotations[parent] @ (axes @ local @ axes.T))  # (T, 3, 3)
        positions.append(positions[parent] + rotations[-1] @ offset)
    return np.stack(positions, axis=1), rotations[BONES.index("head")][:, :, 2]  # faces +z
