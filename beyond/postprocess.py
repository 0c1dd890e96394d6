"""Post-processing: repair what a few smooth coefficients cannot express.

Problem: a raw forecast has a discontinuity at its first frame, its feet skate, and its bones
stretch.

    python evaluate.py runs/gaze --test-windows 100 --no-polish

Idea: after sampling, ease into the forecast with a spring, hold slow feet still, and give each
bone its length back while the feet stay where they are. It works for any model. Flag: --polish.

Axes: B batch, K samples, H observed frames, F future frames, J joints, C coordinates.
"""

import torch
from torch import Tensor

from datasets import Body
from sources.clip import PROTOCOLS

SPRING_FRAMES = 3  # the spring's time constant: a tenth of a second
# How stiffly a joint keeps its position, where a bone keeps its length with stiffness 1.
PINNED_STIFFNESS, FREE_STIFFNESS = 10, 0.03


def postprocess_futures(
    past: Tensor,  # (B, H, J, C)
    futures: Tensor,  # (B, K, F, J, C)
    body: Body,
    known: Tensor | None = None,  # (B, F, J, C), NaN where free
    spring_frames: float = SPRING_FRAMES,
) -> Tensor:
    futures, pinned = remove_discontinuity(past, futures, spring_frames), list(body.feet)
    if body.feet:
        futures = remove_foot_skating(past, futures, body)
    if known is not None:
        is_known = known.isfinite()
        futures = known[:, None].where(is_known[:, None], futures)
        is_whole_pose = is_known.flatten(2).all(dim=-1, keepdim=True)  # its bones are right already
        pinned += (is_known.any(dim=-1) & ~is_whole_pose).any(dim=(0, 1)).nonzero()[:, 0].tolist()
    if body.parents and body.coordinates == 3:  # an image foreshortens bones
        pinned += [0] if pinned and PROTOCOLS[body.protocol].rooted else []
        futures = restore_bone_lengths(past, futures, body.parents, pinned)
    return futures


def remove_discontinuity(past: Tensor, futures: Tensor, tau: float) -> Tensor:
    """Start each future at the last position and velocity. The change decays in `tau` frames."""
    observed, predicted = past[:, None, -2:], futures[:, :, :2]
    observed_velocity = observed[:, :, -1:] - observed[:, :, :1]
    predicted_velocity = predicted[:, :, -1:] - predicted[:, :, :1]
    gap = observed[:, :, -1:] - (predicted[:, :, :1] - predicted_velocity)  # (B, K, 1, J, C)
    t = torch.arange(1, futures.shape[2] + 1, device=past.device)[:, None, None]
    # A critically damped spring, (gap + slope t) exp(-t / tau), starts at the missing velocity.
    decay, slope = (-t / tau).exp(), observed_velocity - predicted_velocity + gap / tau
    return futures.addcmul(gap, decay).addcmul_(slope, t * decay)


def remove_foot_skating(past: Tensor, futures: Tensor, body: Body) -> Tensor:
    """The slower a foot moves, the more it stays where it was. During a step it catches up."""
    feet = list(body.feet)
    path, position = (
        futures[:, :, :, feet],
        past[:, None, -1, feet],
    )  # (B, K, F, 2, C), (B, 1, 2, C)
    steps = path.diff(dim=2, prepend=position[:, :, None].expand_as(path[:, :, :1]))
    speed = body.fps * steps.norm(dim=-1, keepdim=True)
    weight = (speed / body.size).square().clamp(max=1)  # 1 from one body size a second
    for frame in range(path.shape[2]):
        path[:, :, frame] = position = position.lerp(path[:, :, frame], weight[:, :, frame])
    return futures.index_copy(3, torch.tensor(feet, device=past.device), path)


def restore_bone_lengths(
    past: Tensor, futures: Tensor, parents: tuple[int, ...], pinned: list[int]
) -> Tensor:
    """Keep each bone's direction, but give it its last observed length.

    With no `pinned` joints, the root stays and that is exact. Otherwise it minimises the sum of
    |bone - target bone|^2 + stiffness |joint - its old position|^2, in two iterations.
    """
    parent, identity = torch.tensor(parents), torch.eye(len(parents), dtype=torch.float64)
    to_bones = (identity - identity[parent])[parent >= 0]  # (bones, J): bone = joint - parent
    stiffness = torch.full((len(parent),), FREE_STIFFNESS) if pinned else (parent < 0).float()
    stiffness[pinned] = PINNED_STIFFNESS
    to_joints = torch.linalg.solve(to_bones.T @ to_bones + stiffness.diag(), to_bones.T).to(past)
    to_bones = to_bones.to(past)

    joints = futures.flatten(1, 2).permute(2, 3, 0, 1).contiguous()  # (J, C, B, K F)
    lengths = (to_bones @ past[:, -1]).norm(dim=-1).T[:, None, :, None]  # (bones, 1, B, 1)
    original = bones = torch.tensordot(to_bones, joints, dims=1)  # (bones, C, B, K F)
    for remaining_count in range(1 if pinned else 0, -1, -1):
        target = bones * (lengths * (bones.square().sum(dim=1, keepdim=True) + 1e-18).rsqrt())
        moved = joints + torch.tensordot(to_joints, target - original, dims=1)
        if remaining_count:
            bones = torch.tensordot(to_bones, moved, dims=1)
    return moved.permute(2, 3, 0, 1).reshape(futures.shape)
