"""The coefficients that are diffused: a basis, its scales, and a least-squares fit to known values.

Problem: every cosine of the DCT is flat at the window's end, so every forecast brakes. A fifth of
the window is the past, which is known. And travel is so much larger than limb motion that the limbs
drown in the noise, and glide along:

    python train.py --model gazemodiff --no-smooth

Idea: a ramp and sines, on the future alone. All start at 0, and may end at any speed. The root and
the joints relative to it get coefficients of their own, and each coefficient is divided by the
square root of its standard deviation. Flag: --smooth.

Axes: B batch, K samples, H observed frames, F future frames, T = H + F, L coefficients, J joints,
C coordinates.
"""

import math

import torch
from torch import Tensor, nn

from beyond.body_frame import measure_principal_deviation
from datasets import Body
from dct import dct, dct_matrix, idct

COEFFICIENTS_PER_SECOND = 6  # the fastest sine then has 3 Hz, a little more than a runner's steps
PRINCIPAL_DEVIATION = 2  # of the coefficients' first principal component; the noise has 1


class CosineBasis(nn.Module):
    """The paper's DCT, and one scale: motion (..., T, J, C) <-> coefficients (..., L, J, C)."""

    spans_past = True

    def __init__(self, observe: int, horizon: int, count: int, body: Body) -> None:
        super().__init__()
        self.matrix: Tensor = nn.Buffer(
            self.make_matrix(observe, horizon, count, body.fps)
        )  # (L, T)
        self.scale = nn.Buffer(torch.ones(len(self.matrix), body.joints, body.coordinates))
        # 1 for each joint that is expressed relative to the root; here, none is.
        self.root_mask = nn.Buffer(torch.zeros(body.joints, 1), persistent=False)

    def make_matrix(self, observe: int, horizon: int, count: int, fps: float) -> Tensor:
        return dct_matrix(observe + horizon, count)

    def encode_motion(self, motion: Tensor) -> Tensor:
        y = dct(motion, self.matrix)
        return (y - self.root_mask * y[..., :1, :]) / self.scale

    def decode_motion(self, y: Tensor, frames: slice = slice(None)) -> Tensor:
        y = y * self.scale
        return idct(y + self.root_mask * y[..., :1, :], self.matrix[:, frames].contiguous())

    def fit_scale(self, motion: Tensor) -> None:
        deviation = measure_principal_deviation(self.encode_motion(motion))
        self.scale.mul_(deviation / PRINCIPAL_DEVIATION + 1e-6)


class SineBasis(CosineBasis):
    """Ours: t and sin(k pi t) on the future, orthonormalised, and a scale for each coefficient."""

    spans_past = False

    def __init__(self, observe: int, horizon: int, count: int, body: Body) -> None:
        super().__init__(observe, horizon, count, body)
        self.root_mask[1:] = 1

    def make_matrix(self, observe: int, horizon: int, count: int, fps: float) -> Tensor:
        count = max(round(COEFFICIENTS_PER_SECOND * horizon / fps), count)
        t = torch.arange(1, horizon + 1, dtype=torch.float64) / horizon  # (F,) up to 1
        curves = [t] + [torch.sin(k * math.pi * t) for k in range(1, min(count, horizon))]
        matrix = torch.zeros(count, observe + horizon)
        matrix[: len(curves), observe:] = torch.linalg.qr(torch.stack(curves, dim=1)).Q.T
        return matrix

    def fit_scale(self, motion: Tensor) -> None:
        deviation = self.encode_motion(motion).square().mean(dim=0).sqrt()  # (L, J, C)
        self.scale.mul_((deviation + 1e-6).sqrt())
        super().fit_scale(motion)


class LeastSquaresFit:
    """Inpainting: move coefficients by the least change that fits the known values (--exact).

    Eq. 8 writes known frames into the motion, and the truncated DCT then smooths most of them away
    (--no-exact). Here, coefficients that vary much in training are cheap to change, so a far goal
    moves the path and not the bones. It is the measurement update of a Kalman filter.
    """

    def __init__(
        self,
        basis: CosineBasis,
        prior_scale: Tensor,  # (L, J, C): each coefficient's range in training
        known: Tensor,  # (B, T, J, C), NaN where free
        tolerance: Tensor,  # the standard deviation of a known value's error
    ) -> None:
        self.basis, self.prior_scale = basis, prior_scale
        self.known, self.M = known.nan_to_num()[:, None], known.isfinite()[:, None]
        mask = self.M[:, 0].float()
        if (mask == mask[:1]).all():
            mask = mask[:1]  # one linear system serves the whole batch
        # A change u, in units of prior_scale, moves the known values by A u, where A decodes and
        # masks. |A u - residual|^2 / tolerance^2 + |u|^2 is least at
        #     (A^T A + tolerance^2 I) u = A^T residual.
        self.coupling = torch.eye(known.shape[2]).to(known)  # (J, J): the root moves the others
        self.coupling[:, :1] += basis.root_mask
        self.unit = (prior_scale * basis.scale).movedim(-1, 0).flatten(1)  # (C, L J)
        with torch.autocast(known.device.type, enabled=False):
            joint_gram = torch.einsum("lt,btjc,mt->bcjlm", basis.matrix, mask, basis.matrix)
            pairs = self.coupling[:, :, None] * self.coupling[:, None]  # (J, J, J)
            gram = torch.einsum("bcjlm,jin->bclimn", joint_gram, pairs).flatten(4).flatten(2, 3)
        gram = gram * self.unit[:, :, None] * self.unit[:, None]  # A^T A: (B, C, L J, L J)
        identity = torch.eye(gram.shape[-1]).to(gram)
        self.factors = torch.linalg.lu_factor(gram + tolerance**2 * identity)

    def project_coefficients(self, y: Tensor) -> Tensor:
        """(B, K, L, J, C) -> the same, moved towards the known values."""
        residual = self.M * (self.known - self.basis.decode_motion(y))  # (B, K, T, J, C)
        with torch.autocast(y.device.type, enabled=False):
            rhs = torch.einsum("bkljc,jn->bclnk", dct(residual, self.basis.matrix), self.coupling)
        u = torch.linalg.lu_solve(*self.factors, self.unit[..., None] * rhs.flatten(2, 3))
        return y + self.prior_scale * u.unflatten(2, y.shape[2:4]).permute(0, 4, 2, 3, 1)
