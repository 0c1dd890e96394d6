"""Express every window in the body's own coordinate frame.

Problem: a walk is the same walk wherever it happens, but a model of room coordinates must learn it
again for each position and heading. For diffusion it is worse: where people roam, the data are
far larger than the unit noise, so the noise never hides them and sampling starts out of
distribution.

    python train.py --model gazemodiff --recipe paper --size small --no-normalize

Idea: --normalize centres each window on its last observed root and applies one scale. --relative
centres it and also rotates it to a fixed heading. Any model can use either.

Axes: B batch, K samples, H observed frames, T frames, J joints, C coordinates, A cue width.
"""

import torch
from torch import Tensor

from datasets import Body, compute_heading, get_floor_position, turn

# After --normalize, the standard deviation of the windows' first principal component. It is large
# enough that the small components rise above the noise, and small enough that the noise hides it.
NORMALIZED_DEVIATION = 6.5


class BodyFrame:
    def __init__(
        self,
        past: Tensor,  # (B, H, J, C)
        body: Body,
        center: bool = True,
        rotate: bool = True,
        scale: Tensor | float = 1.0,
    ) -> None:
        self.body, self.scale = body, scale
        self.origin = get_floor_position(past) * center  # (B, 1, 1, C)
        if rotate:
            self.rotation = compute_heading(past[:, -1], body)  # (B, C, C)
        else:
            self.rotation = torch.eye(body.coordinates).to(past).expand(len(past), -1, -1)

    def enter(self, poses: Tensor) -> Tensor:
        """Transform poses (B, T, J, C) from world coordinates to the body frame."""
        return turn(poses - self.origin, self.rotation * self.scale)

    def enter_cue(self, cue: Tensor) -> Tensor:
        """Transform a cue (B, H, A): a point as a joint, a direction by the rotation alone."""
        if self.body.cue_geometry == "point":
            return self.enter(cue[:, :, None])[:, :, 0]
        return turn(cue, self.rotation) if self.body.cue_geometry else cue

    def restore_world(self, futures: Tensor) -> Tensor:
        """The inverse of `enter`, for futures (B, K, T, J, C)."""
        return turn(futures, self.rotation.mT / self.scale) + self.origin[:, None]


def measure_principal_deviation(samples: Tensor) -> Tensor:
    """The root mean square of samples (B, ...) along their first principal axis."""
    return torch.linalg.matrix_norm(samples.flatten(1), ord=2) / len(samples) ** 0.5


def measure_cue_statistics(cue: Tensor, body: Body) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation (A,), so that no unit drowns another."""
    mean = cue.nanmean(dim=(0, 1)).nan_to_num()
    variance = (cue - mean).square().nanmean(dim=(0, 1)).nan_to_num()
    if body.cue_geometry:  # x, y and z have one unit, and a level gaze's z is mostly noise
        variance = variance.mean().expand_as(mean)
    is_constant = variance <= (1e-5 * mean).square()  # but for rounding
    return mean, variance.sqrt().masked_fill(is_constant, 1)
