"""Data augmentation: make more people out of few.

Problem: on a few minutes of motion, a network memorises its training windows. Compare the two
curves.png:

    python train.py --model gazemodiff --data PATH --no-augment

Idea: play each window at a random speed and size, and mirror some (--augment). --posture-jitter
and --time-reversal go further. --turn is the augmentation of GazeMoDiff's authors.

Axes: B batch, H observed frames, F future frames, T = H + F, J joints, C coordinates, A cue width.
"""

import math

import torch
from torch import Tensor

from datasets import Batch, Body, Windows, about_z, get_floor_position, turn

SIZE_RANGE = 0.05  # to either side of 1: about as much as people differ


def sample_factors(half_range: float, count: int) -> Tensor:
    return 1 + half_range * (2 * torch.rand(count) - 1)


def sample_retimed_poses(windows: Windows, index: Tensor, speed_range: float) -> Tensor:
    """Play each window faster or slower around its last observed frame: (B, T, J, C)."""
    now = windows.starts[index] + windows.observe - 1  # (B,)
    clip_index = windows.get_clip_index(now)
    max_past_speed = (now - windows.clip_offsets[clip_index]) / (windows.observe - 1)
    max_future_speed = (windows.clip_offsets[clip_index + 1] - 1 - now) / windows.horizon
    speed = (
        sample_factors(speed_range, len(index)).minimum(max_past_speed).minimum(max_future_speed)
    )
    time = speed[:, None] * torch.arange(1 - windows.observe, 1 + windows.horizon)  # (B, T)
    before, after = (
        windows.gather_poses((now[:, None] + frames.long()).clamp(0, len(windows.pose) - 1))
        for frames in (time.floor(), time.ceil())
    )
    return before.lerp_(after, (time % 1)[..., None, None])


def mirror_windows(poses: Tensor, cue: Tensor, body: Body, mask: Tensor) -> None:
    """Negate x in the masked windows, in place. Left and right joints then swap their indices."""
    if body.mirror_order:
        flip = torch.tensor([-1.0, 1, 1])[: body.coordinates]
        poses[mask] = poses[mask].index_select(2, torch.tensor(body.mirror_order)) * flip
        # The affect that would go with a mirrored motion is unknown, so it counts as missing.
        cue[mask] *= flip if body.cue_geometry else torch.nan


def augment_batch(windows: Windows, index: Tensor, is_mild: bool, speed_range: float) -> Batch:
    """Apply a random speed, size and mirroring to these windows.

    `is_mild` keeps the speed and mirrors less, as more would hide a weak or an early cue: another
    speed blurs how long ago the cue was, and a mirrored window has no affect at all.
    """
    body, observe, cue = windows.body, windows.observe, windows.gather_cue(index)
    if speed_range and not is_mild:
        poses = sample_retimed_poses(windows, index, speed_range)
    else:
        frames = windows.starts[index, None] + torch.arange(observe + windows.horizon)
        poses = windows.gather_poses(frames)
    origin = get_floor_position(poses[:, :observe])  # (B, 1, 1, C)
    size = sample_factors(SIZE_RANGE, len(index)).view(-1, 1, 1, 1)
    poses = (poses - origin) * size
    if body.cue_geometry == "point":
        cue = (cue - origin[:, 0]) * size[:, 0]
    mirror_windows(poses, cue, body, torch.rand(len(index)) < (1 / 4 if is_mild else 1 / 2))
    poses += origin
    if body.cue_geometry == "point":
        cue += origin[:, 0]
    return Batch(poses[:, :observe], cue, poses[:, observe:])


def turn_and_mirror(batch: Batch, body: Body) -> Batch:
    """GazeMoDiff's augmentation: a random turn, a mirror in x and one in y, each half the time."""
    if body.coordinates == 2:  # an image has a fixed up direction
        return batch
    (past, cue, future), observe = batch, batch.past.shape[1]
    is_turned, mirrors_x, mirrors_y = torch.rand(3, len(past)) < 0.5
    angle = is_turned * torch.rand(len(past)) * 2 * math.pi
    rotation = about_z(angle + mirrors_y * math.pi)  # a mirror in y is one in x, and half a turn
    poses, cue = torch.cat([past, future], dim=1), cue.clone()
    mirror_windows(poses, cue, body, mirrors_x ^ mirrors_y)
    poses, cue = turn(poses, rotation), turn(cue, rotation) if body.cue_geometry else cue
    return Batch(poses[:, :observe], cue, poses[:, observe:])


def jitter_posture(batch: Batch, body: Body, deviation: float) -> Batch:
    """Rotate each bone by its own random angle, the same throughout the window: a new person.

    `deviation` is in radians about each axis. The root and the bone lengths do not change.
    """
    if not body.parents or body.coordinates == 2:
        return batch
    identity = torch.eye(body.joints + 1, body.joints)  # the last row, for parent -1, is zero
    to_bones = identity[:-1] - identity[list(body.parents)]  # bones = to_bones @ joints
    has_parent = to_bones.sum(dim=1, keepdim=True) == 0  # (J, 1)
    angles = deviation * has_parent * torch.randn(len(batch.past), body.joints, 3)
    # A rotation is the exponential of the cross-product matrix of its rotation vector.
    rotations = torch.linalg.cross(angles[:, :, None], torch.eye(3)[None, None]).matrix_exp()
    # Joints to bones, rotate, and back to joints: one linear map (B, 3 J, 3 J) for all frames.
    matrix = torch.einsum("ji,kj,bjcd->bickd", to_bones, to_bones.inverse(), rotations)
    matrix = matrix.flatten(3).flatten(1, 2)
    past, future = ((x.flatten(2) @ matrix).view(x.shape) for x in (batch.past, batch.future))
    return Batch(past, batch.cue, future)


def reverse_time(batch: Batch, fraction: float) -> Batch:
    """Play a fraction of the windows backwards, in place. Their cue then counts as missing."""
    (past, cue, future), count = batch, round(fraction * len(batch.past))
    poses = torch.cat([past[:count], future[:count]], dim=1).flip(1)
    past[:count], future[:count] = poses.split([past.shape[1], future.shape[1]], dim=1)
    cue[:count] = torch.nan
    return batch
