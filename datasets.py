"""From recordings to batches: splits, windows, the cue and its corrupted controls.

    python datasets.py PATH              what a file or directory holds, and how it would be split
    python datasets.py PATH --out DIR    also write it as .npz clips

A window is H observed frames and the F frames that follow. The cue is the second signal, such as
affect or gaze; a model without one gets a cue of width 0. sources/loading.py reads the files, and
sources/splits.py assigns the subjects to the training, validation and test splits.

Axes: B batch, N windows, H observed frames, F future frames, J joints, C coordinates, A cue width.
"""

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sources.clip import PROTOCOLS, Clip, get_cue_geometry
from sources.files import InputError
from sources.loading import SIMULATORS, get_data_name, is_marked_simulated, read_clips, write_clips
from sources.preprocessing import measure_body_size
from sources.skeleton import find_feet, find_hip_pair, get_mirror_order
from sources.splits import get_window_starts, make_splits
from support import cli

CUE_CONTROLS = ("real", "none", "shuffled", "random")
PAPER_CUES = {"gaze": "gaze", "head": "head direction", "affect": "affect"}  # keys and labels
PAPER_WINDOWS = {2: (30, 30), 3: (15, 60)}  # H and F of the 2D paper and of the 3D paper
VAL_FRACTION = 0.15


class Batch(NamedTuple):
    past: Tensor  # (B, H, J, C)
    cue: Tensor  # (B, H, A); NaN where there was no reading
    future: Tensor  # (B, F, J, C)

    def to(self, device: torch.device) -> Batch:
        return Batch(*(x.to(device) for x in self))


@dataclass(frozen=True)
class Body:
    """The skeleton and the cue that a model was built for. It is stored in the checkpoint."""

    joints: int
    coordinates: int
    names: tuple[str, ...] | None
    parents: tuple[int, ...] | None
    hip_pair: tuple[int, int]  # two joints, such as the hips, whose line gives the heading
    size: float  # the joints' mean distance from their centre: about 0.5 m for an adult
    protocol: str
    fps: float
    cue_key: str | None  # the clips' array that holds the cue
    cue_dim: int
    aspect: float | None = None  # in 2D, the image's width / height
    feet: tuple[int, ...] = ()  # the joints that stand on the floor, if there is one

    @classmethod
    def of(cls, clips: list[Clip], cue_key: str | None) -> Self:
        """Measure the body in these clips."""
        first = clips[0]
        poses = np.concatenate([clip.pose[::50] for clip in clips])
        cues = (
            clip.get_streams()[cue_key] for clip in clips if cue_key and clip.has_values(cue_key)
        )
        return cls(
            joints=poses.shape[1],
            coordinates=poses.shape[2],
            names=first.joints,
            parents=first.parents,
            hip_pair=find_hip_pair(poses, first.joints),
            size=measure_body_size(poses),
            protocol=first.protocol,
            fps=PROTOCOLS[first.protocol].fps,
            cue_key=cue_key,
            cue_dim=next((cue.shape[1] for cue in cues), 0),
            aspect=next((clip.aspect for clip in clips if clip.aspect), None),
            feet=find_feet(poses, first.joints),
        )

    @cached_property
    def cue_geometry(self) -> str | None:
        """Whether the cue is a "direction" or a "point" in the pose's space, and moves with it."""
        return get_cue_geometry(self.cue_key or "") if self.cue_dim == self.coordinates else None

    @property
    def cue_label(self) -> str:
        return PAPER_CUES.get(self.cue_key or "", self.cue_key or "no cue")

    @cached_property
    def mirror_order(self) -> list[int] | None:
        """For each joint, the index of the same joint on the other side, if the names show it."""
        return get_mirror_order(self.names)


# Windows ------------------------------------------------------------------------------------------


def concatenate_stream(clips: list[Clip], key: str | None, width: int) -> Tensor:
    """Concatenate one array of all clips along time, with NaN for a clip that lacks it."""
    parts = []
    for clip in clips:
        values = clip.get_streams().get(key or "")
        parts.append(np.full((len(clip), width), np.nan, np.float32) if values is None else values)
    return torch.from_numpy(np.concatenate(parts))


class Windows:
    """Concatenated clips. A window is only the index of its first frame until it is requested.

    Training takes a window at every frame (`dense`); scoring takes one at the protocol's stride.
    """

    def __init__(
        self, clips: list[Clip], body: Body, observe: int, horizon: int, dense: bool = False
    ) -> None:
        self.clips = clips
        self.body = body
        self.observe = observe
        self.horizon = horizon
        self.pose = concatenate_stream(clips, "pose", body.joints)  # (frames, J, C)
        self.cue = concatenate_stream(clips, body.cue_key, body.cue_dim)  # (frames, A)
        self.clip_offsets = torch.tensor([0] + [len(clip) for clip in clips]).cumsum(0)
        self.all_starts = self.list_starts(dense)
        self.starts = self.all_starts  # (N,); fewer after `thinned`
        self.cue_starts = self.starts  # where each window takes its cue from
        self.cue_label = body.cue_label

    def list_starts(self, dense: bool) -> Tensor:
        starts = [
            get_window_starts(clip, self.observe, self.horizon, dense) + offset
            for clip, offset in zip(self.clips, self.clip_offsets.tolist())
        ]
        return torch.from_numpy(np.concatenate(starts))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Tensor | slice) -> Batch:
        frames = self.starts[index, None] + torch.arange(self.observe + self.horizon)  # (B, H + F)
        past, future = self.gather_poses(frames).split([self.observe, self.horizon], dim=1)
        return Batch(past, self.gather_cue(index), future)

    def gather_poses(self, frames: Tensor) -> Tensor:
        return self.pose.index_select(0, frames.flatten()).unflatten(0, frames.shape)

    def gather_cue(self, index: Tensor | slice) -> Tensor:
        starts, cue_starts = self.starts[index], self.cue_starts[index]  # (B,)
        cue = self.cue[cue_starts[:, None] + torch.arange(self.observe)]  # (B, H, A)
        if starts.equal(cue_starts):
            return cue
        # A shuffled gaze keeps its angle to the body, or a model could tell that it is shuffled.
        now = self.observe - 1
        return transfer_cue(cue, self.pose[cue_starts + now], self.pose[starts + now], self.body)

    def get_clip_index(self, frames: Tensor) -> Tensor:
        return torch.bucketize(frames, self.clip_offsets, right=True) - 1

    def thinned(self, count: int | None) -> Self:
        """Subsample at most `count` of these windows, evenly spaced."""
        if count is None or count >= len(self):
            return self
        index = torch.linspace(0, len(self) - 1, count, dtype=torch.float64).round().long()
        subset = copy.copy(self)
        subset.starts = self.starts[index]
        subset.cue_starts = self.cue_starts[index]
        return subset

    def measure_cue_coverage(self) -> float:
        """The fraction of these windows that observe at least one reading of the cue."""
        has_cue = self.cue.isfinite().any(dim=1).unfold(0, self.observe, 1).any(dim=1)  # by start
        return has_cue[self.starts].float().mean().item()

    @cached_property
    def visibility(self) -> Tensor | None:
        """(frames, J), if the clips have it."""
        if not any(clip.has_values("visibility") for clip in self.clips):
            return None
        return concatenate_stream(self.clips, "visibility", self.body.joints)


# The cue and its controls -------------------------------------------------------------------------


def parse_cue(cue: str) -> tuple[str, str]:
    """Split --cue into a control and a key: "shuffled:head", or "head" for "real:head"."""
    control, _, key = cue.partition(":")
    return (control, key) if control in CUE_CONTROLS else ("real", cue)


def find_cue_key(cue: str, default_keys: tuple[str, ...], clips: list[Clip], hint: str) -> str:
    """Return the key that --cue names, or else the first of `default_keys` that the clips have."""
    _, explicit_key = parse_cue(cue)
    keys = (explicit_key,) if explicit_key else default_keys
    available = sorted({key for clip in clips for key in clip.list_cues()})
    for key in keys:
        if key in available:
            return key
    found = f"the cues there are {', '.join(available)}" if available else "there is no cue there"
    raise InputError(f"{clips[0].source}: has no {keys[0]} ({found}); {hint}")


def corrupt_cue(windows: Windows, control: str, seed: int) -> Windows:
    """The controls of the affect paper's section 4.7. A useful cue loses its gain under them."""
    if control == "real" or not windows.body.cue_key:
        return windows
    windows = copy.copy(windows)
    generator = torch.Generator().manual_seed(seed)
    windows.cue_label = f"{control} {windows.cue_label}"
    if control == "none":
        windows.cue = torch.full_like(windows.cue, torch.nan)
        windows.cue_label = "no cue"
    elif control == "random":
        windows.cue = torch.randn(windows.cue.shape, generator=generator)
        if windows.body.cue_geometry == "point":  # around the body, or it would give its position
            windows.cue += windows.pose[:, 0]
    else:
        windows.cue_starts = sample_donor_starts(windows, generator)
    return windows


def sample_donor_starts(windows: Windows, generator: torch.Generator) -> Tensor:
    """For each window, a random one of another recording; in a single one, half its length away."""
    donors = windows.list_starts(dense=True)
    _, indices = np.unique([clip.label for clip in windows.clips], return_inverse=True)
    recording = torch.from_numpy(indices)  # of each clip
    if len(recording[windows.get_clip_index(donors)].unique()) == 1:
        shift = len(donors) // 2
        if shift < windows.observe + windows.horizon:  # the cue would come from its own future
            cause = "is too short to shuffle, as it is its split's only recording"
            hint = "record more, shorten --horizon or pass --val-fraction 0"
            raise InputError(f"--cue shuffled: {windows.clips[0].source} {cause}; {hint}")
        return donors[(torch.searchsorted(donors, windows.starts) + shift) % len(donors)]
    starts = windows.starts.clone()
    original = recording[windows.get_clip_index(windows.starts)]
    while (is_same := recording[windows.get_clip_index(starts)] == original).any():
        index = torch.randint(len(donors), (int(is_same.sum()),), generator=generator)
        starts[is_same] = donors[index]
    return starts


# Geometry -----------------------------------------------------------------------------------------


def get_floor_position(past: Tensor) -> Tensor:
    """The root's last observed position; in 3D, the point on the floor below it: (B, 1, 1, C)."""
    root = past[:, -1:, :1]
    return root * (torch.arange(root.shape[-1], device=root.device) < 2)  # keep x and y


def about_z(angle: Tensor) -> Tensor:
    """Rotation matrices (B, 3, 3) about the vertical axis."""
    cos = angle.cos()
    sin = angle.sin()
    zero = torch.zeros_like(angle)
    entries = [cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1]
    return torch.stack(entries, dim=-1).view(-1, 3, 3)


def compute_heading(pose: Tensor, body: Body) -> Tensor:
    """The rotations (B, C, C) that align the hips of poses (B, J, C) with the x axis."""
    if body.coordinates == 2:  # an image has a fixed up direction, so it is not rotated
        return torch.eye(2).to(pose).expand(len(pose), 2, 2)
    x, y, _ = (pose[:, body.hip_pair[0]] - pose[:, body.hip_pair[1]]).unbind(-1)
    return about_z(torch.atan2(y, x))


def turn(vectors: Tensor, rotation: Tensor) -> Tensor:
    """Rotate vectors (B, ..., C) by matrices (B, C, C)."""
    return (vectors.flatten(1, -2) @ rotation).view(vectors.shape)


def transfer_cue(cue: Tensor, source: Tensor, target: Tensor, body: Body) -> Tensor:
    """Move a cue (B, H, A) rigidly, as the body moves from pose `source` (B, J, C) to `target`."""
    if not body.cue_geometry:
        return cue
    rotation = compute_heading(source, body) @ compute_heading(target, body).mT
    if body.cue_geometry == "direction":
        return turn(cue, rotation)
    return turn(cue - source[:, :1], rotation) + target[:, :1]


# The command --------------------------------------------------------------------------------------


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    parser.add_argument("path", help=f"a file, a directory, or one of {', '.join(SIMULATORS)}")
    parser.add_argument("--out", type=Path, help="write the recordings to this new directory")
    cli.add_reading_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    flags = make_parser().parse_args(argv)
    clips = read_clips(flags.path, cli.get_read_options(flags))
    joints, coordinates = clips[0].pose.shape[1:]
    observe, horizon = PROTOCOLS[clips[0].protocol].window or PAPER_WINDOWS[coordinates]
    splits = make_splits(clips, observe, horizon, VAL_FRACTION)
    clip_count = f"{len(clips):,} clip" + "s" * (len(clips) > 1)
    duration = cli.format_duration(sum(len(clip) / clip.fps for clip in clips))
    cue_keys = sorted({key for clip in clips for key in clip.list_cues()})
    print(f"{get_data_name(flags.path)}: {clip_count}, {duration} long")
    print(f"  {joints} joints in {coordinates}D; arrays for --cue: {', '.join(cue_keys) or 'none'}")
    print(splits.format_summary(cue_keys))
    if flags.out:
        write_clips(clips, flags.out, is_marked_simulated(flags.path))
        print(f"wrote {clip_count} to {flags.out}")


if __name__ == "__main__":
    cli.run_command(main)
