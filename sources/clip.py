"""One recording, and its .npz file. docs/data.md describes the format.

Axes: T frames, J joints, C coordinates, A channels of a cue.
"""

import copy
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sources.files import InputError, open_archive, parse_array, write_atomically
from sources.skeleton import MEDIAPIPE_JOINTS, MEDIAPIPE_PARENTS

CUE_KEYS = ("gaze", "head", "affect")
STREAMS = ("pose", *CUE_KEYS, "visibility", "interpolated")  # arrays with a row for each frame
METADATA = ("fps", "parents", "joints", "protocol", "aspect")
SPLITS = ("train", "val", "test")
MAX_CONSTANT_ROWS = 4  # a shorter array, such as a camera matrix, is not meant to be a cue
MAX_VALUE = 1e6  # beyond it, float32 cannot resolve a body's motion


class Protocol(NamedTuple):
    """How a data set is cut and scored. A published benchmark fixes its own."""

    fps: float = 30  # clips are resampled to this rate
    cut_at_jumps: bool = True
    neighbour_radius: float = 0.4  # of the multimodal metrics
    stride: int = 15  # frames between scored windows
    window: tuple[int, int] | None = None  # observed and forecast frames
    rooted: bool = False  # joint 0 is subtracted in every frame
    world_neighbours: bool = False  # neighbours are chosen and scored in world coordinates


PROTOCOLS = {
    "standard": Protocol(),
    "gazemotion": Protocol(world_neighbours=True),
    "humaneva": Protocol(60, False, 0.5, stride=15, window=(15, 60), rooted=True),
    "h36m": Protocol(50, False, 0.5, stride=25, window=(25, 100), rooted=True),
}


@dataclass(frozen=True)
class ReadOptions:
    """What a file does not state. Each field is the flag of that name; None is its absence."""

    scale: float | None = None  # metres for each unit of the file
    fps: float | None = None  # of files that state no rate
    up: str | None = None  # x, y, z, -x, -y or -z
    image_size: tuple[int, int] | None = None  # width and height; it says that poses are 2D
    layout: str | None = None  # mediapipe, coco or openpose, for joints without names
    drop_joints: str | None = None  # names or indices, separated by commas
    floor: float | None = None  # its height in metres, after scaling

    def __or__(self, other: ReadOptions) -> ReadOptions:
        """Override these options with those that `other` states."""
        return replace(self, **{key: each for key, each in vars(other).items() if each is not None})


NO_OPTIONS = ReadOptions()


def get_cue_geometry(key: str) -> str | None:
    """Return "direction" if the cue rotates with the body, "point" if it also translates."""
    if key in ("gaze", "head") or key.endswith("_direction"):
        return "direction"
    return "point" if key.endswith("_point") else None


def classify_cue(values: ndarray | None) -> int:
    """Return 1 if the rows are distributions, -1 if values lie far outside 0 to 1, and else 0."""
    if values is None or values.shape[1] == 1:
        return 0
    is_distribution = (abs(values.sum(axis=1) - 1) < 0.02) & (values >= 0).all(axis=1)
    return -1 if (abs(values) > 1.5).any() else int(is_distribution.mean() > 0.5)


@dataclass(eq=False)
class Clip:
    """T frames of J joints. NaN means not tracked. The constructor validates shapes and types."""

    pose: ndarray  # (T, J, 3) metres, z up, joint 0 the root; or (T, J, 2) in the image, y down
    fps: float
    gaze: ndarray | None = None  # (T, 3) unit directions, in the frame of `pose`
    head: ndarray | None = None  # (T, 3) likewise
    affect: ndarray | None = None  # (T, A)
    visibility: ndarray | None = None  # (T, J) from 0 to 1
    parents: tuple[int, ...] | None = None  # -1 for a joint without one
    joints: tuple[str, ...] | None = None
    protocol: str = "standard"
    aspect: float | None = None  # in 2D, the image's width / height, if it is known
    # (T, 1): 1 where a frame depends on a later one, so that no observation may end there
    interpolated: ndarray | None = None
    extras: dict[str, ndarray] = field(default_factory=dict)  # custom cues, each (T, A)
    channel_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by the cue's key
    # The remaining fields describe the clip's origin, and are not stored in its file.
    source: str = "clip"  # its name in messages: usually the path
    name: str = ""
    subject: str = ""
    directories: tuple[str, ...] = ()  # above its file, from the one that the user named
    split: str | None = None  # set only where the data fix it
    digest: str = ""  # a hash of the whole recording's pose; set when splitting
    cue_digest: str = ""  # likewise, of its rate and cues
    group: str = ""  # shared by likely copies of one motion; set when splitting
    offset: int = 0  # of a split's piece: its first frame in the recording, at the protocol's rate
    kind: str = ""  # the format: bvh, csv, npz and so on, or clip for what motioncue wrote
    options: ReadOptions = NO_OPTIONS  # with which it was read
    is_z_up: bool = False  # the user has stated so, whatever the body's posture
    notes: list[str] = field(default_factory=list)  # the reader's assumptions, for the summary

    def __post_init__(self) -> None:
        shape = np.shape(self.pose)
        is_valid = len(shape) == 3 and shape[2] in (2, 3) and 0 not in shape
        self.require(is_valid, f"pose has shape {shape}, not (frames, joints, 2 or 3)")
        self.require(self.protocol in PROTOCOLS, f"unknown protocol {self.protocol!r}")
        self.fps = self._validate_number("fps", 1, 2000)
        if self.aspect is not None:
            self.aspect = self._validate_number("aspect", 0.01, 100)
        self._validate_streams(*shape)
        self._validate_skeleton(shape[1])

    def require(self, condition: object, cause: str) -> None:
        """Raise an InputError that names the clip, unless `condition` holds."""
        if not condition:
            raise InputError(f"{self.source}: {cause}")

    def _validate_number(self, key: str, low: float, high: float) -> float:
        value = np.ravel(getattr(self, key))
        is_valid = value.size == 1 and value.dtype.kind in "fiu" and low <= value[0] <= high
        self.require(is_valid, f"{key} must be one number from {low} to {high}")
        return float(value[0])

    def _validate_names(self, key: str, values: Any, count: int) -> tuple[str, ...]:
        names = np.asarray(values)
        is_valid = names.shape == (count,) and names.dtype.kind in "USiu"
        self.require(is_valid, f"{key} must hold {count} names")
        if names.dtype.kind == "S":
            names = np.char.decode(names, "utf-8", "replace")
        return tuple(map(str, names.tolist()))

    def _validate_streams(self, frame_count: int, joint_count: int, coordinates: int) -> None:
        widths = {"gaze": 3, "head": 3, "visibility": joint_count, "interpolated": 1}
        for key, values in self.get_streams().items():
            self.require(values.dtype.kind in "fiub", f"{key} holds {values.dtype}, not numbers")
            if key != "pose":
                values = values.reshape(-1, 1) if values.ndim < 2 else values
                width = coordinates if get_cue_geometry(key) else values.shape[1] or 1
                shape = values.shape
                expected = (frame_count, widths.get(key, width))
                self.require(shape == expected, f"{key} has shape {shape}, not {expected}")
            if key in STREAMS:  # a custom cue may have any unit
                is_bounded = not (abs(values) > np.float32(MAX_VALUE)).any()
                self.require(is_bounded, f"{key} holds infinite or huge values; use NaN if lost")
            names = self.channel_names.get(key)
            if names is not None:
                names = self._validate_names(f"{key}_names", names, values.shape[1])
                self.channel_names = self.channel_names | {key: names}
            (vars(self) if key in STREAMS else self.extras)[key] = np.asarray(values, np.float32)

    def _validate_skeleton(self, count: int) -> None:
        if count == len(MEDIAPIPE_JOINTS) and self.joints is None and self.parents is None:
            self.joints = MEDIAPIPE_JOINTS
        if self.joints is not None:
            self.joints = self._validate_names("joints", self.joints, count)
        if self.joints == MEDIAPIPE_JOINTS and self.parents is None:
            self.parents = MEDIAPIPE_PARENTS
        if self.parents is not None:
            parents = np.asarray(self.parents)
            is_valid = parents.shape == (count,) and parents.dtype.kind in "iu"
            self.require(
                is_valid and -1 <= parents.min() <= parents.max() < count,
                f"parents must hold {count} joint indices, with -1 for the root",
            )
            # Pointer jumping: after log2(J) steps, every joint of a tree has reached index -1.
            ancestors = np.append(parents.astype(int), -1)
            for _ in range(count.bit_length()):
                ancestors = ancestors[ancestors]
            self.require(ancestors.max() == -1, "parents form a loop; the root's must be -1")
            self.parents = tuple(parents.tolist())

    @property
    def label(self) -> str:
        """The recording's name within its data set, independent of the directory's location."""
        return "/".join(filter(None, (self.split, self.subject, self.name)))

    @property
    def is_3d(self) -> bool:
        return self.pose.shape[2] == 3

    @property
    def is_recorded(self) -> ndarray:
        """(T,) whether a frame is independent of later ones, so an observation may end on it."""
        mask = self.interpolated
        return np.ones(len(self), bool) if mask is None else mask[:, 0] == 0

    def __len__(self) -> int:
        return len(self.pose)

    def __getitem__(self, frames: slice) -> Clip:
        return self.replace_streams({key: rows[frames] for key, rows in self.get_streams().items()})

    def has_values(self, key: str) -> bool:
        """Whether the stream `key` has any value that is not NaN."""
        return not np.isnan(self.get_streams().get(key, np.nan)).all()

    def list_cues(self) -> list[str]:
        return [key for key in (*CUE_KEYS, *self.extras) if self.has_values(key)]

    def list_keys(self, geometry: str) -> list[str]:
        """Return the cues that are a "point" or a "direction" in the pose's coordinates."""
        streams = self.get_streams()
        keys = (key for key in streams if get_cue_geometry(key) == geometry)
        return [key for key in keys if streams[key].shape[1] == self.pose.shape[2]]

    def get_streams(self) -> dict[str, ndarray]:
        streams = {key: getattr(self, key) for key in STREAMS} | self.extras
        return {key: np.asarray(values) for key, values in streams.items() if values is not None}

    def replace_streams(self, streams: dict[str, Any], fps: float | None = None) -> Clip:
        """Return a shallow copy with these streams as float32. It is not validated again."""
        clip = copy.copy(self)
        clip.fps = fps or self.fps
        clip.extras = dict(self.extras)
        for key, values in streams.items():
            (vars(clip) if key in STREAMS else clip.extras)[key] = np.asarray(values, np.float32)
        return clip


def stack_samples(clips: list[Clip]) -> ndarray:
    """Return eight evenly spaced poses of each of N clips: (N, 8, J, C)."""
    return np.stack([clip.pose[np.arange(8) * len(clip) // 8] for clip in clips])


def load_arrays(path: str | Path) -> dict[str, Any]:
    """Load an .npz file. An unreadable array is an error only if a clip needs its key."""
    arrays = {}
    with open_archive(path) as archive:
        for key in (name[:-4] for name in archive.namelist() if name.endswith(".npy")):
            with nullcontext() if key in STREAMS + METADATA else suppress(InputError):
                arrays[key] = parse_array(archive.open(f"{key}.npy"), f"{path}: {key}")
    return arrays


def build_clip(arrays: dict[str, Any], path: Path, fps: float | None) -> Clip:
    """Make a clip of the arrays of the file `path`. `fps` is used only if they state no rate."""
    if "pose" not in arrays:
        raise InputError(
            f"{path}: has no 'pose', only {', '.join(arrays)}; "
            "a clip needs joint positions under 'pose', not rotations"
        )
    fields = {key: arrays.pop(key) for key in STREAMS + METADATA if key in arrays}
    if fields.setdefault("fps", fps) is None:
        raise InputError(f"{path}: states no frame rate; pass --fps")
    fields["protocol"] = str(fields.get("protocol", "standard"))
    extras = {}
    notes = []
    frames = fields["pose"].shape[:1]
    for key, values in arrays.items():
        if not (values.ndim and values.size and values.dtype.kind in "fiub"):
            continue
        if values.ndim < 3 and values.shape[:1] == frames and not np.isinf(values).any():
            extras[key] = values
        elif len(values) > MAX_CONSTANT_ROWS:
            cause = f"{path}: {key} has shape {values.shape}, and pose {fields['pose'].shape}"
            if get_cue_geometry(key):
                raise InputError(f"{cause}; a cue needs one row for each frame, and no infinity")
            notes.append(f"{key} is not a cue, as it lacks one finite row for each frame ({cause})")
    names = {key: arrays[f"{key}_names"] for key in fields | extras if f"{key}_names" in arrays}
    return Clip(
        **fields, extras=extras, channel_names=names, source=str(path), name=path.stem, notes=notes
    )


def write_clip(clip: Clip, path: str | Path) -> None:
    arrays: dict[str, Any] = clip.get_streams()
    arrays |= {key: value for key in METADATA if (value := getattr(clip, key)) is not None}
    arrays |= {f"{key}_names": names for key, names in clip.channel_names.items()}
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)
