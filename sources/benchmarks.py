"""Read Human3.6M and HumanEva-I from VideoPose3D's files, by the protocols of DLow and HumanMAC."""

import io
import pickle
import pickletools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sources.clip import PROTOCOLS, Clip, ReadOptions
from sources.files import convert_errors, open_archive
from sources.skeleton import concatenate_sides


class Benchmark(NamedTuple):
    protocol: str
    train_groups: list[str]
    test_groups: list[str]
    removed_joints: list[int]
    joints: tuple[str, ...]
    parents: tuple[int, ...]


ARMS = concatenate_sides("shoulder", "elbow", "wrist")
LEGS = concatenate_sides("hip", "knee", "ankle")
HUMAN36M = Benchmark(
    "h36m",
    ["S1", "S5", "S6", "S7", "S8"],
    ["S9", "S11"],
    [4, 5, 9, 10, 11, 16, *range(20, 25), *range(28, 32)],
    ("pelvis", *LEGS[3:], *LEGS[:3], "spine", "thorax", "nose", "head", *ARMS),
    (-1, 0, 1, 2, 0, 4, 5, 0, 7, 8, 9, 8, 11, 12, 8, 14, 15),
)
HUMANEVA = Benchmark(
    "humaneva",
    ["Train/S1", "Train/S2", "Train/S3"],
    ["Validate/S1", "Validate/S2", "Validate/S3"],  # the same three people
    [],
    ("pelvis", "thorax", *ARMS, *LEGS, "head"),
    (-1, 0, 1, 2, 3, 1, 5, 6, 0, 8, 9, 0, 11, 12, 1),
)
REMOVED_TAKES = (
    "Train/S3 Walking 1 chunk0",
    "Train/S3 Walking 1 chunk2",
    "Validate/S3 Walking 1 chunk4",
)


def read_benchmark(path: Path, options: ReadOptions) -> list[Clip]:
    """Return a clip for each take. The protocol fixes rate, unit and axes: `options` is unused."""
    # A damaged pickle can raise almost anything.
    with convert_errors(f"{path}: not Human3.6M's or HumanEva-I's file", Exception):
        groups = unpickle_groups(path)
        benchmark = HUMANEVA if "Train/S1" in groups else HUMAN36M
        protocol, train, test, removed, joints, parents = benchmark
        clips = []
        shape = (len(joints) + len(removed), 3)
        for group in train + test:
            if not groups.get(group):
                raise ValueError(f"it lacks {group}")
            for take, pickled in groups.pop(group).items():  # pop frees the memory as we go
                if f"{group} {take}" in REMOVED_TAKES:
                    continue
                pose = pickled.get_array()
                if pose.shape[1:] != shape:
                    raise ValueError(f"{take} has frames of shape {pose.shape[1:]}, not {shape}")
                pose = pose.take(np.delete(range(shape[0]), removed), axis=1)  # (T, J, 3)
                subject = group.split("/")[-1]
                clip = Clip(
                    pose - pose[:, :1],
                    PROTOCOLS[protocol].fps,
                    parents=parents,
                    joints=joints,
                    protocol=protocol,
                    source=f"{path}: {subject} {take}",
                    name=str(take),
                    subject=subject,
                    split="train" if group in train else "test",
                )
                clips.append(clip)
    return clips


class PickledArray:
    """Stands in for NumPy while unpickling and only stores what it is given, so no code runs."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def get_array(self) -> np.ndarray:
        _, shape, dtype, is_fortran, data = self.state
        if isinstance(data, PickledArray):  # protocol 2 pickles bytes as encode(text, "latin1")
            data = data.arguments[0].encode("latin1")
        values = np.frombuffer(data, dtype.state[1] + dtype.arguments[0])  # byte order and type
        return values.reshape(shape, order="F" if is_fortran else "C")


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        """Import nothing: every name that the pickle asks for is a PickledArray, or an error."""
        if name not in ("_reconstruct", "ndarray", "dtype", "encode"):
            raise ValueError(f"it asks for {module}.{name}, and only arrays are admitted")
        return PickledArray


def unpickle_groups(path: Path) -> dict[str, dict[str, PickledArray]]:
    """Return `positions_3d`, a pickled dict {group: {take: (T, J, 3) in metres, z up}}."""
    stream = io.BytesIO()
    with open_archive(path) as archive, archive.open("positions_3d.npy") as member:
        member.read(10)  # an .npy file opens with 10 fixed bytes and a line of text
        member.readline(1000)
        shutil.copyfileobj(member, stream)  # in chunks, which takes half the memory
    size = stream.tell()
    stream.seek(0)
    # Unpickling allocates what a length or a memo index claims. A dry run checks both first.
    for opcode, index, _ in pickletools.genops(stream):
        if opcode.name.endswith("PUT") and int(index or 0) > size:
            raise ValueError("it claims more objects than it has bytes")
    stream.seek(0)
    return ArrayUnpickler(stream).load().state[-1][0]  # an object array that holds one dict
