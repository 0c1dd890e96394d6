"""A small MLP that forecasts 50 futures at once (`--model mlp`). It is ours, and in neither paper.

The benchmarks score the best of 50 futures, so this model trains on just that. An encoder reads
the past, 50 learned queries each turn its output into one future, and the loss is the error of
the best one (winner-takes-all). The futures are a designed set, not draws from a distribution:
they are not equally likely, there are no more than 50, and they cannot be inpainted.

It is also the worked example of the model contract: a constructor, `loss` and `forecast`.

Axes: B batch, K hypotheses, H observed frames, F future frames, L basis functions, J joints,
C coordinates, Q query width. Inside the model, futures have the shape (J, C, F, K, B): a CPU
vectorises along the last axis, and C = 3 is too short for that.
"""

import torch
from torch import Tensor, nn

from datasets import Body
from dct import dct_matrix
from sources.files import InputError

HYPOTHESIS_COUNT = 50  # the benchmarks' K
BASIS_SIZE = 12  # L
FDE_WEIGHT, RANDOM_WEIGHT = 0.5, 0.005  # beside ADE's 1; larger weights cost ADE and diversity
RIGID_TOLERANCE = 0.02  # a bone whose length varies by less than this fraction keeps its length


def move_batch_last(poses: Tensor) -> Tensor:
    return poses[:, None].permute(3, 4, 2, 1, 0).contiguous()  # (B, F, J, C) -> (J, C, F, 1, B)


def compute_norm(x: Tensor, *dims: int) -> Tensor:
    """The L2 norm over `dims`. It is never 0, so it has a gradient and can be a divisor."""
    return ((x * x).sum(dims, keepdim=True) + 1e-10).sqrt()


class ResidualBlock(nn.Sequential):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class MultiHypothesisMLP(nn.Module):
    is_stochastic = True

    def __init__(
        self,
        observe: int,
        horizon: int,
        joints: int,
        coordinates: int,
        cue_dim: int,
        body: Body,
        width: int = 128,
        layers: int = 2,
        query_width: int = 64,  # Q; all K queries pass through the decoder, so it sets the cost
    ) -> None:
        super().__init__()
        # A bone is a joint minus its parent, and the root's is its position. Without a skeleton,
        # every joint's parent is the root.
        parents = list(body.parents or [-1] + [0] * (joints - 1))
        self.to_bones = nn.Buffer(torch.eye(joints) - torch.eye(joints + 1, joints)[parents])
        self.scale = nn.Buffer(torch.ones(joints, 1))
        self.is_rigid = nn.Buffer(self.scale == 0)

        # The encoder reads the last frame, the last velocity, and the DCT of the past relative to
        # the last frame. The factors bring the three to a similar size.
        frames = torch.eye(observe)
        last = frames[-1:]
        history = 2 * dct_matrix(observe, BASIS_SIZE) @ (frames - last)
        self.filters = nn.Buffer(torch.cat([last, 20 * (last - frames[-2]), history]))
        # A future is the last pose plus a sum of sin(k pi t) / (k pi), which is t for k = 0. All
        # are 0 at t = 0, so no future jumps. The factors make them small and about equal in size.
        time, k = torch.arange(1, horizon + 1)[:, None] / horizon, torch.arange(BASIS_SIZE)
        self.basis = nn.Buffer(0.3 * (k + 1) * time * torch.sinc(k * time))  # (F, L)

        self.encoder = nn.Sequential(
            nn.Linear((BASIS_SIZE + 2) * joints * coordinates + observe * cue_dim, width),
            *(ResidualBlock(width, 4 * width) for _ in range(layers)),
            nn.LayerNorm(width),
            nn.Linear(width, 2 * query_width),
        )
        self.queries = nn.Parameter(torch.randn(HYPOTHESIS_COUNT, 1, query_width))
        self.decoder = nn.Sequential(
            ResidualBlock(query_width, query_width),
            nn.Linear(query_width, joints * coordinates * BASIS_SIZE, bias=False),
        )

    def fit_normalization(self, past: Tensor, cue: Tensor, future: Tensor) -> None:
        """Measure each bone's mean length, and whether it is rigid: in an image it is not."""
        lengths = compute_norm(self.to_bones @ torch.cat([past, future], 1), 3)  # (B, H + F, J, 1)
        self.scale[:] = lengths.mean((0, 1))
        self.is_rigid[:] = (lengths / lengths[:, :1]).std((0, 1)) < RIGID_TOLERANCE
        self.is_rigid[0] = False  # the root may travel

    def forward(self, past: Tensor, cue: Tensor, queries: Tensor, basis: Tensor) -> Tensor:
        """Decode `queries` (K, B or 1, Q) at the frames of `basis` (F, L): (J, C, F, K, B)."""
        summary = self.to_bones @ torch.einsum("lh,bhjc->bljc", self.filters, past) / self.scale
        # FiLM: the past and the cue scale and shift every query, by (B, Q) each.
        gain, shift = self.encoder(torch.cat([summary.flatten(1), cue.flatten(1)], 1)).chunk(2, 1)
        coefficients = self.decoder(queries * (1 + gain) + shift)  # (K, B, J C L)
        change = basis @ coefficients.flatten(0, 1).T.unflatten(0, (*past.shape[2:], -1))
        last = move_batch_last(summary[:, :1])
        bones = last + change.unflatten(3, (-1, len(past)))  # (J, C, F, K, B)
        # A rigid bone only turns: it keeps its last observed length.
        correction = compute_norm(last, 1) / compute_norm(bones, 1)
        bones = bones * correction.where(self.is_rigid[..., None, None, None], 1)
        return torch.tensordot(self.to_bones.inverse() * self.scale.T, bones, 1)  # back to joints

    def loss(self, past: Tensor, cue: Tensor, future: Tensor) -> Tensor:
        def compute_errors(queries: Tensor, frames: Tensor) -> Tensor:
            futures = self(past, cue, queries, self.basis[frames])
            return compute_norm(futures - move_batch_last(future[:, frames]), 0, 1)[0, 0]

        # Motion is smooth, so 12 frames stand for all, and 4 suffice to rank the hypotheses.
        frames = torch.linspace(len(self.basis) - 1, 0, 12).long()  # final frame first
        with torch.no_grad():
            errors = compute_errors(self.queries, frames[::3])  # (4, K, B)
        # Only three get a gradient: the best by ADE, the best by FDE, and, with a small weight, a
        # random one, so that a hypothesis that never wins is still plausible.
        best = errors.mean(0).argmin(0)
        index = torch.stack([best, errors[0].argmin(0), torch.randint_like(best, HYPOTHESIS_COUNT)])
        errors = compute_errors(self.queries[index, 0], frames)  # (12, 3, B)
        return (errors[:, 0] + FDE_WEIGHT * errors[0, 1] + RANDOM_WEIGHT * errors[:, 2]).mean()

    def forecast(self, past: Tensor, cue: Tensor, samples: int) -> Tensor:
        if samples > HYPOTHESIS_COUNT:
            raise InputError(f"--samples {samples}: mlp has only {HYPOTHESIS_COUNT} futures")
        return self(past, cue, self.queries[:samples], self.basis).permute(4, 3, 2, 0, 1)

    def get_sampling_metadata(self, samples: int) -> str:
        return "as a designed set, not as random draws"
