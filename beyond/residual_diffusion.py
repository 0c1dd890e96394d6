"""The default recipe of `gazemodiff` and `humanmac`: diffuse only what a simple guess misses.

Problem: at high noise, a good prediction of the noise says almost nothing about the motion, and the
network must also reproduce the pose that it was given. So Alg. 1 needs long training and many
sampling steps:

    python train.py --model gazemodiff --recipe paper --size small --steps 500

Idea: keep the paper's networks and its reverse process, and change what they work on.

    motion = reference(past) + basis.decode(y), where y is diffused

The class has three exchangeable parts, so that each can be tried alone:

    part        the paper's        ours                flag
    reference   PaddedReference    FadingReference     --relative
    basis       CosineBasis        SineBasis           --smooth (see bases.py)
    objective   NoiseObjective     DistanceObjective   --loss distance, --contact

Axes: B batch, K samples, H observed frames, F future frames, T = H + F, L coefficients, J joints,
C coordinates, A cue width.
"""

from typing import Any

import torch
from torch import Tensor, nn

from beyond.bases import CosineBasis, LeastSquaresFit, SineBasis
from datasets import Body
from dct import dct, dct_matrix, pad_last_frame
from diffusion import GazeMoDiff, build_mask, sample_condition_mask, spaced_levels
from sources.files import InputError

LOSS_FPS = 15  # a few coefficients change slowly, so this many frames a second tell as much as all
MIN_BFLOAT16_WIDTH = 64  # narrower matrices do not repay the conversions
# The tolerance of a known value, in body sizes. A coefficient's range is about ten standard
# deviations and an adult's size is 0.5 m, so this stands for 0.4 * 0.5 m / 10 = 2 cm.
KNOWN_TOLERANCE = 0.4


class ResidualDiffusion(GazeMoDiff):
    def __init__(
        self,
        reference: PaddedReference,
        basis: CosineBasis,
        objective: NoiseObjective,
        body: Body,
        starts: int = 0,  # the number of learned initial noise vectors
        **sizes: Any,
    ) -> None:
        super().__init__(basis_matrix=basis.matrix, **sizes)
        self.reference, self.scaled_basis, self.objective = reference, basis, objective
        self.body, self.is_fusion_wide = body, sizes.get("graph_width", 128) >= MIN_BFLOAT16_WIDTH
        self.body_size = nn.Buffer(torch.ones(()))  # in the units that this model is given
        self.learned_noise = LearnedNoise(starts, basis.scale.shape) if starts else None
        first = 0 if basis.spans_past else self.observe - 1
        stride = min(max(round(body.fps / LOSS_FPS), 1), self.frames - 1 - first)
        self.loss_frames = slice(first + (self.frames - 1 - first) % stride, None, stride)

    def condition(self, past: Tensor, gaze: Tensor) -> Tensor:
        """Encode the conditioning input: (B, L, J + 1, C)."""
        uses_bfloat16 = self.is_fusion_wide and torch.is_autocast_enabled(past.device.type)
        with torch.autocast(past.device.type, torch.bfloat16, enabled=uses_bfloat16):
            return self.fusion(*self.reference.encode_inputs(past, gaze))

    def loss(
        self, past: Tensor, gaze: Tensor, future: Tensor, training_progress: float = 0
    ) -> Tensor:
        motion, condition_mask = torch.cat([past, future], dim=1), sample_condition_mask(past)
        residual = motion - self.reference(past, condition_mask)  # (B, T, J, C)
        condition = self.condition(past, gaze)
        y_t, t, eps = self.sample_noisy(self.scaled_basis.encode_motion(residual))
        output = self.denoiser(y_t, condition_mask * condition, t)  # (B, K, L, J, C)
        loss = self.objective.compute_loss(self, output, eps, residual, motion)
        if self.learned_noise and training_progress > LearnedNoise.FIRST_PROGRESS:
            y_full = self.scaled_basis.encode_motion(motion - self.reference(past))
            loss = loss + self.learned_noise.compute_loss(self, condition, y_full)
        return loss

    def guess_clean(self, y: Tensor, t: int, condition: Tensor) -> Tensor:
        """The x0-prediction (B, K, L, J, C) from the noisy coefficients at timestep t."""
        if self.objective.predicts_noise:
            return super().guess_clean(y, t, condition)
        return self.denoiser(y, condition, torch.tensor([[t]]))

    @torch.no_grad()
    def forecast(
        self,
        past: Tensor,
        gaze: Tensor,
        samples: int = 50,
        steps: int = 4,
        eta: float = 0,
        temperature: float = 1,
        unconditioned: bool = False,
        known: Tensor | None = None,  # (B, F, J, C), NaN where free
        exact: bool = True,  # inpaint by least squares, and not by Eq. 8
        starts: bool = False,  # use the learned initial noise vectors
    ) -> Tensor:
        basis, observe = self.scaled_basis, self.observe
        condition = self.condition(past, gaze) * (not unconditioned)
        reference = self.reference(past, not unconditioned)  # (B, T, J, C)
        past = past - reference[:, :observe]
        known = None if known is None else known - reference[:, observe:]

        least_squares = None
        if known is not None and exact:
            prior_scale, tolerance = (
                self.clamp_max - self.clamp_min,
                KNOWN_TOLERANCE * self.body_size,
            )
            target, known = torch.cat([past, known], dim=1), None
            least_squares = LeastSquaresFit(basis, prior_scale, target, tolerance)
        elif known is not None and not basis.spans_past:
            raise InputError("--no-exact needs a --no-smooth run, as Eq. 8 works on the DCT")

        def predict_x0(y: Tensor, t: int) -> Tensor:
            y = self.guess_clean(y, t, condition)
            return least_squares.project_coefficients(y) if least_squares else y

        if starts and self.learned_noise:
            noise = self.learned_noise.vectors.expand(len(past), -1, -1, -1, -1)
            y = predict_x0(noise, LearnedNoise.TIMESTEP)
        else:
            # Alg. 2. A SineBasis is zero in the observed frames, so there Eq. 8 changes nothing.
            x_known, M = build_mask(past, known, self.frames)
            y_known = basis.encode_motion(x_known)[:, None]
            y = temperature * torch.randn(
                len(past), samples, *basis.scale.shape, device=past.device
            )
            for y_s in self.denoise(y, y_known, M, predict_x0, spaced_levels(steps), eta):
                y = y_s  # (B, K, L, J, C)
        return basis.decode_motion(y, slice(observe, None)) + reference[:, None, observe:]

    def fit_normalization(self, past: Tensor, gaze: Tensor, future: Tensor) -> None:
        self.body_size.fill_((past - past.mean(dim=2, keepdim=True)).norm(dim=-1).mean())
        self.reference.fit_statistics(past)
        residual = torch.cat([past, future], dim=1) - self.reference(past)
        if self.reference.holds_past:  # otherwise the motion keeps its scale, as in the paper
            self.scaled_basis.fit_scale(residual)
        y_full = self.scaled_basis.encode_motion(residual)
        self.measure_range(y_full)
        if self.learned_noise:
            self.learned_noise.initialize_vectors(y_full)


def build_parts(
    body: Body,
    observe: int,
    horizon: int,
    relative: bool,
    smooth: bool,
    loss: str,
    contact: bool,
    augment: bool,
    blur: float,
    dct_coefficients: int = 10,
) -> dict[str, Any]:
    """Translate the flags into the three parts of a ResidualDiffusion."""
    shape = (observe, horizon, dct_coefficients, body)
    basis = SineBasis(*shape) if smooth else CosineBasis(*shape)
    reference = PaddedReference(*shape, smooth)
    if relative:
        reference = FadingReference(*shape, smooth, condition_noise=blur * augment)
    objective = DistanceObjective(contact) if loss == "distance" else NoiseObjective()
    return {"reference": reference, "basis": basis, "objective": objective}


# References: the guess that needs no learning, and the inputs of the fusion -----------------------


class PaddedReference(nn.Module):
    """The paper's: no reference, but the padded past for a basis that cannot express the past."""

    def __init__(
        self, observe: int, horizon: int, count: int, body: Body, holds_past: bool
    ) -> None:
        super().__init__()
        self.frames, self.holds_past = observe + horizon, holds_past
        self.matrix = nn.Buffer(dct_matrix(self.frames, count), persistent=False)

    def forward(self, past: Tensor, condition_mask: Tensor | bool = True) -> Tensor:
        return pad_last_frame(past, self.frames) * self.holds_past  # (B, T, J, C)

    def encode_inputs(self, past: Tensor, gaze: Tensor) -> list[Tensor]:
        return [dct(pad_last_frame(x, self.frames), self.matrix) for x in (past, gaze[:, :, None])]

    def fit_statistics(self, past: Tensor) -> None:
        pass


class FadingReference(PaddedReference):
    """Ours: the past, and then a linear fade from the last pose to the mean pose, on the spot."""

    def __init__(
        self,
        observe: int,
        horizon: int,
        count: int,
        body: Body,
        always_holds_past: bool,
        condition_noise: float,
    ) -> None:
        super().__init__(observe, horizon, count, body, holds_past=True)
        self.always_holds_past, self.condition_noise = always_holds_past, condition_noise
        time = torch.arange(1 - observe, 1 + horizon)[:, None, None]
        self.fade = nn.Buffer(1 - (time / horizon).clamp(min=0), persistent=False)  # from 1 to 0
        self.past_basis = nn.Buffer(dct_matrix(observe, count - 1))  # (L - 1, H)
        self.mean_pose = nn.Buffer(torch.zeros(body.joints, body.coordinates))
        self.past_scale = nn.Buffer(torch.ones(count, 1, 1))

    def forward(self, past: Tensor, condition_mask: Tensor | bool = True) -> Tensor:
        """An unconditional window gets the mean pose throughout, if the basis spans the past."""
        mean_pose = self.mean_pose - self.mean_pose[:1] + past[:, -1:, :1]  # at the last root
        weight = self.fade * (self.always_holds_past or condition_mask)
        return mean_pose.lerp(pad_last_frame(past, self.frames), weight)  # (B, T, J, C)

    def encode_past(self, past: Tensor) -> Tensor:
        """The last frame, and the DCT of the offsets from it: (B, L, J, C).

        The paper's coefficients, those of the padded past, are near copies of each other.
        """
        return torch.cat([past[:, -1:], dct(past - past[:, -1:], self.past_basis)], dim=1)

    def encode_inputs(self, past: Tensor, gaze: Tensor) -> list[Tensor]:
        y_pose = self.encode_past(past - self.mean_pose) / self.past_scale
        if self.training and self.condition_noise:  # --blur: the fewer the data, the more they need
            y_pose = y_pose + self.condition_noise * torch.randn_like(y_pose)
        return [y_pose, self.encode_past(gaze[:, :, None])]

    def fit_statistics(self, past: Tensor) -> None:
        self.mean_pose[:] = past.mean(dim=(0, 1))
        y_pose = self.encode_past(past - self.mean_pose)
        self.past_scale[:, 0, 0] = y_pose.square().mean(dim=(0, 2, 3)).sqrt() + 1e-6


# Objectives: what the denoiser's output means, and its loss ---------------------------------------


class NoiseObjective:
    """The paper's: noise prediction, with a squared error."""

    predicts_noise = True

    def compute_loss(
        self,
        model: ResidualDiffusion,
        output: Tensor,
        eps: Tensor,
        residual: Tensor,
        motion: Tensor,
    ) -> Tensor:
        return (eps - output).square().mean()


class DistanceObjective(NoiseObjective):
    """Ours: x0-prediction, with the error measured in space, as ADE measures it.

    ADE hardly notices foot skating or a trembling limb. So `contact` adds the error of each frame's
    velocity, and any movement of a foot while the true one stands.
    """

    predicts_noise = False
    # Both weights are in seconds: a velocity error counts as the distance covered in that time.
    VELOCITY_WEIGHT, CONTACT_WEIGHT = 1 / 3, 1.0
    CONTACT_SPEED = 0.5  # in body sizes a second; a slower foot is standing

    def __init__(self, contact: bool) -> None:
        self.contact = contact

    def compute_loss(
        self,
        model: ResidualDiffusion,
        output: Tensor,
        eps: Tensor,
        residual: Tensor,
        motion: Tensor,
    ) -> Tensor:
        frames = model.loss_frames
        error = model.scaled_basis.decode_motion(output, frames) - residual[:, None, frames]
        # ADE = mean over frames of |predicted pose - true pose|
        loss = error.flatten(3).norm(dim=-1).mean()  # error is (B, K, frames, J, C)
        if not self.contact:
            return loss
        fps, feet = model.body.fps / frames.step, list(model.body.feet)
        velocity_error = fps * error.diff(dim=2)
        loss = loss + self.VELOCITY_WEIGHT * velocity_error.flatten(3).norm(dim=-1).mean()
        if feet:
            true_velocity = fps * motion[:, None, frames, feet].diff(dim=2)  # (B, 1, frames, 2, C)
            is_standing = true_velocity.norm(dim=-1) < self.CONTACT_SPEED * model.body_size
            foot_error = velocity_error.index_select(3, torch.tensor(feet, device=error.device))
            speed = (foot_error + true_velocity).norm(dim=-1)
            loss = loss + self.CONTACT_WEIGHT * (is_standing * speed).sum(dim=-1).mean()
        return loss


# Learned initial noise (--starts N), off by default -----------------------------------------------


class LearnedNoise(nn.Module):
    """N initial noise vectors as parameters, after DLow and SLD.

    Of 50 random samples, many land close together and none where a rare future lies. Here each
    vector passes through the denoiser once, and only those closest to the truth are updated.
    The futures are then a designed set and not random draws, so look at the energy score too.
    """

    TIMESTEP = 1000  # that the denoiser is given with them
    FIRST_PROGRESS = 0.5  # the fraction of training after which they are trained
    WINDOW_COUNT = 16  # of each batch, as trying every vector on a window is costly
    # Weights beside the usual loss. The last, for a random vector, keeps an unused one plausible.
    ADE_WEIGHT, FDE_WEIGHT, RANDOM_WEIGHT = 1.5, 0.5, 0.05

    def __init__(self, count: int, shape: torch.Size) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.zeros(count, *shape))  # (N, L, J, C)

    def initialize_vectors(self, y_full: Tensor) -> None:
        """Begin with the coefficients of training windows, which differ in the ways that matter."""
        self.vectors.data[:] = (y_full - y_full.mean(dim=0))[: len(self.vectors)]

    def compute_loss(self, model: ResidualDiffusion, condition: Tensor, y_full: Tensor) -> Tensor:
        def compute_distances(noise: Tensor, index: Tensor) -> Tensor:
            y = model.guess_clean(noise, self.TIMESTEP, condition[index])
            error = model.scaled_basis.decode_motion(y - y_full[index, None], model.loss_frames)
            return error.flatten(3).norm(dim=-1)  # (windows, vectors, frames)

        index = torch.arange(min(self.WINDOW_COUNT, len(y_full)))
        with torch.no_grad():  # four windows at a time fit the processor's cache
            noise = self.vectors.expand(len(index), -1, -1, -1, -1)
            distances = torch.cat(list(map(compute_distances, noise.split(4), index.split(4))))
        best_ade, best_fde = distances.mean(dim=2).argmin(dim=1), distances[..., -1].argmin(dim=1)
        winners = torch.stack(
            [best_ade, best_fde, torch.randint_like(best_ade, len(self.vectors))], 1
        )
        ade, fde, random = compute_distances(self.vectors[winners], index).unbind(dim=1)
        loss = self.ADE_WEIGHT * ade.mean() + self.FDE_WEIGHT * fde[:, -1].mean()
        return loss + self.RANDOM_WEIGHT * random.mean()
