"""Autoregressive rollout: forecast beyond the horizon, with any model.

Problem: a model predicts F frames and no more.

    python sample.py runs/gaze --frames 300 --samples 3

Idea: observe the end of the forecast, and continue from there. Only the first half of each forecast
is kept, as in the second a model grows unsure and slows down. The cue of those frames is unknown: a
direction keeps its last angle to the body, a point stays where it was, and other cues are missing.
Flag: --frames N.

Axes: B batch, K samples, H observed frames, F future frames, J joints, C coordinates, A cue width.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from datasets import Body, transfer_cue


def extrapolate_cue(cue: Tensor, last_pose: Tensor, past: Tensor, body: Body) -> Tensor:
    """The cue (B, H, A) of a predicted `past`, from the last recorded cue and pose (B, J, C)."""
    if body.cue_geometry == "direction":
        frames = [transfer_cue(cue[:, -1:], last_pose, pose, body) for pose in past.unbind(1)]
        return torch.cat(frames, dim=1)
    return cue[:, -1:].expand_as(cue) if body.cue_geometry else torch.full_like(cue, torch.nan)


def rollout_forecast(
    predict: Callable[..., Tensor],
    body: Body,
    past: Tensor,
    cue: Tensor,
    sampling: Any,
    known: Tensor | None,
    frames: int,
    horizon: int,
) -> Tensor:
    """Return (B, K, frames, J, C), from as many calls of `predict` as it takes."""
    if known is not None:
        known = pad(known, (0, 0, 0, 0, 0, horizon), value=torch.nan)  # the last call overhangs
    futures = predict(past, cue, sampling, None if known is None else known[:, :horizon])
    if frames <= horizon:
        return futures[:, :, :frames]
    # From here on, each sample is a window of its own, with one future.
    batch_size, sample_count = futures.shape[:2]
    past, cue = (x.repeat_interleave(sample_count, dim=0) for x in (past, cue))
    sampling = replace(sampling, samples=1, starts=False, unconditioned=0)
    last_pose, stride, segments = past[:, -1], max(horizon // 2, 1), []
    for start in range(stride, frames, stride):
        segments.append(futures.flatten(0, 1)[:, :stride])
        past = torch.cat([past, segments[-1]], dim=1)[:, -cue.shape[1] :]
        next_known = None
        if known is not None:
            next_known = known[:, start : start + horizon].repeat_interleave(sample_count, dim=0)
        futures = predict(past, extrapolate_cue(cue, last_pose, past, body), sampling, next_known)
    motion = torch.cat([*segments, futures.flatten(0, 1)], dim=1)
    return motion[:, :frames].unflatten(0, (batch_size, sample_count))
