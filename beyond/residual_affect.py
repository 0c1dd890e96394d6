"""The default recipe of a deterministic model: forecast the change from the last observed pose.

Problem: the affect paper's network must pass the whole pose through its last token, and loses about
as much by that as it gains by foresight, so it hardly beats the zero-velocity baseline. And its
squared error is dominated by a few badly tracked landmarks.

    python train.py --model gat --recipe paper --size small --steps 700

Idea: let the network read and write only changes from the last pose, scaled to about 1
(--relative), and train on the distance, which is what gets scored (--loss distance). This wraps any
deterministic network, and calls nothing but its `forecast` and its `loss`.

Axes: B batch, H observed frames, F future frames, J joints, C coordinates, A cue width.
"""

from typing import Any

import torch
from torch import Tensor, nn

VELOCITY_WEIGHT = 5  # one frame's change is small beside the offset from the last pose
POSTURE_WEIGHT = 0.3  # with more, a model memorises the postures of its few training people
FEATURE_GAIN = 0.6  # brings the compressed features to a standard deviation near 1


class ResidualRecipe(nn.Module):
    """It holds statistics of the training data, and no parameters."""

    def __init__(
        self, joints: int, coordinates: int, relative: bool, loss: str, has_features: bool
    ) -> None:
        """`has_features` says that the network takes 3 C `joint_features`, and not just C."""
        super().__init__()
        self.relative, self.loss_name, self.has_features = relative, loss, has_features
        self.mean_pose = nn.Buffer(torch.zeros(joints, coordinates))
        self.pose_scale = nn.Buffer(torch.ones(()))
        self.motion_scale = nn.Buffer(torch.ones(()))

    def loss(self, network: Any, past: Tensor, cue: Tensor, future: Tensor) -> Tensor:
        inputs, target = self.encode_past(past), self.encode_change(future, past)
        if self.loss_name == "squared":
            return network.loss(inputs, cue, target)  # the network's own
        # MPJPE = mean over frames and joints of |forecast - truth|
        return (network.forecast(inputs, cue) - target).norm(dim=-1).mean()

    def forecast(self, network: Any, past: Tensor, cue: Tensor) -> Tensor:
        output = network.forecast(self.encode_past(past), cue).float()  # (B, F, J, C)
        return past[:, -1:] + self.motion_scale * output if self.relative else output

    def encode_change(self, poses: Tensor, past: Tensor) -> Tensor:
        """(poses - last observed pose) / the typical size of that change."""
        return (poses - past[:, -1:]) / self.motion_scale if self.relative else poses

    def encode_past(self, past: Tensor) -> Tensor:
        """The network's input: offsets (B, H, J, C), or with velocity and posture, 3 C wide."""
        offset = self.encode_change(past, past)
        if not (self.relative and self.has_features):
            return offset
        # Motion is tiny beside the differences between people, so it gets inputs of its own.
        velocity = offset.diff(dim=1, prepend=offset[:, :1])
        posture = (past - self.mean_pose) / self.pose_scale
        features = torch.cat([offset, VELOCITY_WEIGHT * velocity, POSTURE_WEIGHT * posture], dim=-1)
        return FEATURE_GAIN * features.abs().log1p().copysign(features)  # compress tracking errors

    def fit_normalization(self, past: Tensor, future: Tensor) -> None:
        self.mean_pose[:] = past.mean(dim=(0, 1))
        self.pose_scale.fill_((past - self.mean_pose).std() + 1e-6)
        self.motion_scale.fill_((future - past[:, -1:]).abs().mean() + 1e-6)
