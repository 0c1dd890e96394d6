"""GazeMoDiff, second half (`--model gazemodiff`), and its baseline HumanMAC (`--model humanmac`).

One past has many futures, so we learn to sample them. Training (Alg. 1) adds noise to the DCT
coefficients of a whole window, and a network, the denoiser, learns to predict that noise. Sampling
(Alg. 2) starts from pure noise and removes it step by step. After each step, masked completion
(Eq. 8) writes the observed frames back in.

Papers: Yan, Hu, Schmitt and Bulling, "GazeMoDiff", arXiv:2312.12090, with equations as in its
supplement; Chen et al., "HumanMAC", arXiv:2302.03665. docs/papers.md explains each correction.
We write DDPM's alpha for the supplement's beta. `--recipe paper` runs this file's `loss` and
`forecast`. The default recipe runs those of a subclass, in beyond/residual_diffusion.py.

Axes: B batch, K samples, H observed frames, F future frames, T = H + F, L DCT coefficients,
J joints, C coordinates, A cue width, D width. Try `python diffusion.py`.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from dct import dct, dct_matrix, idct, pad_last_frame
from gat_fusion import GazePoseFusion

LEVELS = 1500  # the number of diffusion timesteps (noise levels): the supplement's T
CONDITION_DROPOUT = 0.1  # the fraction of training windows without a condition, as in the papers


def cosine_schedule() -> Tensor:
    """The noise schedule abar_t, the signal's share of the variance: from 1 to nearly 0."""
    # Nichol and Dhariwal: abar_t = f(t) / f(0), where f(t) = cos^2(pi/2 (u + 0.008) / 1.008)
    u = torch.arange(LEVELS + 1, dtype=torch.float64) / LEVELS
    f = torch.cos(math.pi / 2 * (u + 0.008) / 1.008) ** 2
    alpha = (f[1:] / f[:-1]).clamp(min=0.001)  # f ends at 0, and sampling divides by abar
    # Eq. 9: abar_t = alpha_1 ... alpha_t
    return torch.cat([torch.ones(1), alpha.cumprod(dim=0)])


def add_noise(clean: Tensor, abar: Tensor | float, eps: Tensor) -> Tensor:
    # Eq. 9: Y_t = sqrt(abar_t) Y + sqrt(1 - abar_t) eps
    return abar**0.5 * clean + (1 - abar) ** 0.5 * eps


def step_down(y_t: Tensor, clean: Tensor, abar_t: float, abar_s: float, eta: float) -> Tensor:
    """The DDIM step (Eq. 10) from timestep t down to s, given the x0-prediction `clean`.

    Correction: its bars are misplaced, and it takes a variance for a deviation. DDPM's step is
        Y_s = (Y_t - (1 - alpha_t) / sqrt(1 - abar_t) eps_theta) / sqrt(alpha_t) + sigma z.
    We write it as DDIM does, which can skip timesteps. It noises the prediction to timestep s:
        Y_s = sqrt(abar_s) clean + sqrt(1 - abar_s - sigma^2) eps_theta + sigma z,
        sigma^2 = eta^2 (1 - abar_s) (1 - abar_t / abar_s) / (1 - abar_t).
    With eta = 1 and s = t - 1 the two are equal; with eta = 0 no fresh noise z enters.
    """
    eps = (y_t - abar_t**0.5 * clean) / (1 - abar_t) ** 0.5  # eps_theta again, but for the clamp
    fresh_share = eta**2 * (1 - abar_t / abar_s) / (1 - abar_t)  # sigma^2 / (1 - abar_s)
    if fresh_share:
        eps = (1 - fresh_share) ** 0.5 * eps + fresh_share**0.5 * torch.randn_like(eps)
    return add_noise(clean, abar_s, eps)


def spaced_levels(steps: int) -> list[int]:
    """Evenly spaced timesteps down to 0. Alg. 2 visits all; the authors' code, with DDIM, 100."""
    return torch.linspace(LEVELS, 0, steps + 1).round().int().tolist()


class GazeMoDiff(nn.Module):
    """Departure: the paper also generates future gaze, and leaves it unscored. We generate pose."""

    is_stochastic = True
    has_cross_attention = True

    def __init__(
        self,
        observe: int = 15,  # H
        horizon: int = 60,  # F
        joints: int = 21,  # J
        coordinates: int = 3,  # C
        cue_dim: int = 3,  # A; 0 is the paper's "w/o gaze"
        dct_coefficients: int = 10,  # L
        width: int = 512,  # D
        layers: int = 4,
        heads: int = 8,
        graph_width: int = 128,
        graph_blocks: int = 4,
        dropout: float = 0.2,
        dropout_class: type[nn.Dropout] = nn.Dropout,
        timesteps_per_window: int = 1,  # K in training; they share one pass of the fusion
        basis_matrix: Tensor | None = None,  # (L, T), in place of the DCT
    ) -> None:
        super().__init__()
        self.observe, self.frames = observe, observe + horizon
        self.timesteps_per_window = timesteps_per_window
        self.abar = cosine_schedule()
        if basis_matrix is None:
            basis_matrix = dct_matrix(self.frames, dct_coefficients)
        self.basis: Tensor = nn.Buffer(basis_matrix.clone())  # (L, T)
        unbounded = torch.full((len(self.basis), joints, coordinates), math.inf)
        self.clamp_min: Tensor = nn.Buffer(-unbounded)  # (L, J, C), until measure_range sets them
        self.clamp_max: Tensor = nn.Buffer(unbounded)
        condition_shape = (dct_coefficients, joints + 1 if cue_dim else joints, coordinates)
        dropout_layer = dropout_class(dropout)
        self.denoiser = Denoiser(
            unbounded.shape,
            condition_shape,
            width,
            layers,
            heads,
            dropout_layer,
            self.has_cross_attention,
        )
        self.fusion: nn.Module = GazePoseFusion(
            dct_coefficients, joints, coordinates, cue_dim, graph_width, graph_blocks, dropout_layer
        )

    def condition(self, past: Tensor, gaze: Tensor) -> Tensor:
        """Encode the conditioning input: past (B, H, J, C), gaze (B, H, A) -> (B, L, J + 1, C)."""
        # Y = DCT(Pad(X)). Correction: Alg. 2 has X_full here, which holds the future.
        y_pose = dct(pad_last_frame(past, self.frames), self.basis)  # (B, L, J, C)
        y_gaze = dct(pad_last_frame(gaze[:, :, None], self.frames), self.basis)  # (B, L, 1, A)
        # H'' = GazePoseFuse(Y)
        return self.fusion(y_pose, y_gaze)

    # Training -------------------------------------------------------------------------------------

    def loss(self, past: Tensor, gaze: Tensor, future: Tensor) -> Tensor:
        """Alg. 1's loop body. The optimiser takes the gradient step, for the fusion too."""
        # Y_full = DCT(X_full)
        y_full = dct(torch.cat([past, future], dim=1), self.basis)  # (B, L, J, C)
        condition = sample_condition_mask(past) * self.condition(past, gaze)
        # Correction: as printed, Alg. 1 never adds the noise.
        y_t, t, eps = self.sample_noisy(y_full)
        # |eps - eps_theta(Y_t, H'', t)|^2
        return (eps - self.denoiser(y_t, condition, t)).square().mean()

    def sample_noisy(self, y_full: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The forward process q(Y_t | Y): return Y_t (B, K, L, J, C), t (B, K) and the noise."""
        # t = Uniform({1, ..., LEVELS})
        t = torch.randint(1, LEVELS + 1, (len(y_full), self.timesteps_per_window))  # (B, K)
        # eps ~ N(0, I)
        eps = torch.randn(*t.shape, *y_full.shape[1:], device=y_full.device)  # (B, K, L, J, C)
        abar_t = self.abar[t, None, None, None].to(eps)  # (B, K, 1, 1, 1)
        return add_noise(y_full[:, None], abar_t, eps), t, eps

    # Sampling -------------------------------------------------------------------------------------

    @torch.no_grad()
    def forecast(
        self,
        past: Tensor,
        gaze: Tensor,
        samples: int = 50,
        steps: int = 100,
        eta: float = 0,
        temperature: float = 1,  # the standard deviation of the initial noise
        unconditioned: bool = False,  # HumanMAC's option: the past enters through Eq. 8 alone
        known: Tensor | None = None,  # (B, F, J, C): future values to complete around, else NaN
    ) -> Tensor:
        """Alg. 2."""
        x_known, M = build_mask(past, known, self.frames)
        y_known = dct(x_known, self.basis)[:, None]  # (B, 1, L, J, C)
        condition = self.condition(past, gaze) * (not unconditioned)
        # Y ~ N(0, I)
        y = temperature * torch.randn(len(past), samples, *y_known.shape[2:], device=past.device)
        guess_clean = partial(self.guess_clean, condition=condition)
        for y_s in self.denoise(y, y_known, M, guess_clean, spaced_levels(steps), eta):
            y = y_s  # (B, K, L, J, C)
        # p = iDCT(Y_0), of which the last F frames are the forecast
        return idct(y, self.basis)[:, :, self.observe :]  # (B, K, F, J, C)

    def denoise(
        self,
        y: Tensor,
        known: Tensor,
        M: Tensor,  # 1 for each frame, joint or coordinate that is known; broadcast to (T, J, C)
        guess_clean: Callable[[Tensor, int], Tensor],
        timesteps: list[int],
        eta: float = 0,  # 0 is DDIM, which adds no fresh noise; 1 is DDPM, as in the supplement
    ) -> Iterator[Tensor]:
        """Alg. 2's reverse process. Yield the coefficients (B, K, L, J, C) after each step."""
        for t, s in pairwise(timesteps):
            abar_t, abar_s = self.abar[t].item(), self.abar[s].item()
            # Eq. 10: Y_pred, the denoiser's step from Y_t
            y_pred = step_down(y, guess_clean(y, t), abar_t, abar_s, eta)
            # Eq. 9: Y_orig, the known motion noised to the same timestep. At s = 0 it is clean.
            # Correction: Alg. 2 prints this without the bars, and with Y_pred's noise.
            y_orig = add_noise(known, abar_s, torch.randn_like(y))
            # Eq. 8: Y = DCT(M iDCT(Y_orig) + (1 - M) iDCT(Y_pred))
            x_orig, x_pred = idct(y_orig, self.basis), idct(y_pred, self.basis)  # (B, K, T, J, C)
            y = dct(M * x_orig + (1 - M) * x_pred, self.basis)
            yield y

    def guess_clean(self, y: Tensor, t: int, condition: Tensor) -> Tensor:
        """The x0-prediction: Eq. 9 solved for Y, with eps_theta(Y_t, H'', t) in place of eps."""
        eps = self.denoiser(y, condition, torch.tensor([[t]]))
        abar = self.abar[t].item()
        clean = (y - (1 - abar) ** 0.5 * eps) / abar**0.5
        # Correction: near pure noise that divides by almost 0, so clamp to the training range.
        return clean.clamp(self.clamp_min, self.clamp_max)

    def fit_normalization(self, past: Tensor, gaze: Tensor, future: Tensor) -> None:
        self.measure_range(dct(torch.cat([past, future], dim=1), self.basis))

    def measure_range(self, y_full: Tensor) -> None:
        """Set the x0-prediction's clamp from the coefficients (B, L, J, C) of training windows."""
        low, high = y_full.aminmax(dim=0)
        margin = (high - low) / 4
        self.clamp_min[:], self.clamp_max[:] = low - margin, high + margin


def sample_condition_mask(past: Tensor) -> Tensor:
    """For each training window, whether the denoiser receives its condition: (B, 1, 1, 1)."""
    return torch.rand(len(past), 1, 1, 1, device=past.device) > CONDITION_DROPOUT


def build_mask(past: Tensor, known: Tensor | None, frames: int) -> tuple[Tensor, Tensor]:
    """Eq. 8's inputs: Pad(X) (B, T, J, C), and a mask M that is 1 in the H observed frames."""
    padded = pad_last_frame(past, frames)
    if known is None:
        return padded, (torch.arange(frames) < past.shape[1]).to(past)[:, None, None]  # (T, 1, 1)
    motion = torch.cat([past, known], dim=1)  # M is also 1 wherever the future is known
    return motion.where(motion.isfinite(), padded), motion.isfinite().float()[:, None]


class NoFusion(nn.Module):
    def forward(self, y_pose: Tensor, y_gaze: Tensor) -> Tensor:
        return y_pose


class HumanMAC(GazeMoDiff):
    """The baseline has no gaze, graphs or cross-attention: the past enters through FiLM alone."""

    has_cross_attention = False

    def __init__(self, **sizes: Any) -> None:
        sizes["cue_dim"] = 0
        super().__init__(**sizes)
        self.fusion = NoFusion()


# The denoiser -------------------------------------------------------------------------------------


def apply_layer_norm(x: Tensor) -> Tensor:
    """LayerNorm without parameters. Given a weight and a bias, torch takes a faster path."""
    width = x.shape[-1]
    return layer_norm(x, (width,), x.new_ones(width), x.new_zeros(width))


class EfficientAttention(nn.Module):
    """Self-attention if `source` is `x`, cross-attention if it is the fused condition."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)  # (..., heads, tokens, D/heads)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        # Eq. 6: Q = Wq Y, K = Wk Y, V = Wv Y
        q = self.query(x)
        k, v = self.key_value(source).chunk(2, dim=-1)
        # Eq. 5: softmax(Q, over features) softmax(K, over tokens)^T LN(V), for each head.
        # Its "+ Y" is in DenoiserLayer. Departure: dropout acts on the output, in FiLM.
        q = self.split_heads(q).softmax(dim=-1)
        k = self.split_heads(k).softmax(dim=-2)
        attended = q @ k.mT @ self.split_heads(apply_layer_norm(v))
        return attended.transpose(-3, -2).flatten(-2)  # (..., tokens, D)


class FiLM(nn.Module):
    """The "step hint": the timestep and the condition scale and shift every feature."""

    def __init__(self, width: int, dropout: nn.Module) -> None:
        super().__init__()
        self.scale_and_shift = nn.Linear(width, 2 * width)  # phi_w and phi_b
        self.out, self.dropout = make_zero_linear(width, width), dropout

    def forward(self, y: Tensor, hint: Tensor) -> Tensor:
        # Eq. 7: w = phi_w(psi(e)), b = phi_b(psi(e)), Y' = SiLU(w Y + b). The hint is psi(e).
        # Correction: as printed it leaves no identity path. So it sits inside the residual
        # branch, with a LayerNorm, 1 + w for w, and a last linear map that starts at zero.
        w, b = self.scale_and_shift(hint).chunk(2, dim=-1)
        return self.dropout(self.out(silu((1 + w) * apply_layer_norm(y) + b)))


def make_zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class DenoiserLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: nn.Module, cross: bool) -> None:
        super().__init__()
        self.self_attention, self.self_film = EfficientAttention(width, heads), FiLM(width, dropout)
        if cross:
            self.cross_attention = EfficientAttention(width, heads)
            self.cross_film = FiLM(width, dropout)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.mlp_film = FiLM(width, dropout)

    def forward(self, x: Tensor, hint: Tensor, fused: Tensor | None) -> Tensor:
        h = apply_layer_norm(x)  # (B, K, L, D)
        x = x + self.self_film(self.self_attention(h, h), hint)
        if fused is not None:
            queries = apply_layer_norm(x).flatten(1, 2)  # (B, K L, D): the samples share the keys
            x = x + self.cross_film(self.cross_attention(queries, fused).view(x.shape), hint)
        return x + self.mlp_film(self.mlp(apply_layer_norm(x)), hint)


class Denoiser(nn.Module):
    """eps_theta: a Transformer whose tokens are the L coefficients."""

    def __init__(
        self,
        shape: tuple[int, ...],  # (L, J, C)
        condition_shape: tuple[int, ...],  # (L, nodes, C)
        width: int,
        layers: int,
        heads: int,
        dropout: nn.Module,
        cross: bool,
    ) -> None:
        super().__init__()
        pose_width, fused_width = math.prod(shape[1:]), math.prod(condition_shape[1:])
        self.embed_coefficients = nn.Linear(pose_width, width)
        self.embed_fused = nn.Linear(fused_width, width) if cross else None
        self.embed_condition = nn.Linear(math.prod(condition_shape), width)
        self.embed_timestep = nn.Sequential(
            nn.Linear(64, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.psi = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.position = nn.Parameter(0.5 * torch.randn(shape[0], width))
        self.layers = nn.ModuleList(
            DenoiserLayer(width, heads, dropout, cross) for _ in range(layers)
        )
        self.head = make_zero_linear(width, pose_width)

    def forward(self, y_t: Tensor, condition: Tensor, t: Tensor) -> Tensor:
        """y_t (B, K, L, J, C), condition (B, L, nodes, C), t (B or 1, K or 1) -> like y_t."""
        # The Transformer's sinusoids of t, with 32 frequencies from 1 to 1/10,000
        angle = t[..., None].to(y_t) * (10 ** torch.linspace(0, -4, 32)).to(y_t)
        timestep = self.embed_timestep(torch.cat([angle.sin(), angle.cos()], dim=-1))
        # Eq. 7's e: the timestep's embedding plus a linear map of the whole condition
        e = timestep + self.embed_condition(condition.flatten(1))[:, None]  # (B, K or 1, D)
        hint = self.psi(e)[:, :, None]  # the same for every token
        fused = None
        if self.embed_fused is not None:
            fused = self.embed_fused(condition.flatten(2))  # (B, L, D)
            fused = fused + self.position[: fused.shape[1]]
        x = self.embed_coefficients(y_t.flatten(3)) + self.position  # (B, K, L, D)
        half, skips = len(self.layers) // 2, []  # as in a U-Net, early inputs rejoin later
        for depth, layer in enumerate(self.layers):
            if depth < half:
                skips.append(x)
            x = layer(x, hint, fused)
            if depth >= len(self.layers) - half:
                x = x + skips.pop()
        return self.head(x).float().view(y_t.shape)


if __name__ == "__main__":

    def make_toy_batch(count: int) -> tuple[Tensor, Tensor, Tensor]:
        """One joint stands for 4 frames, then goes where it looked for 8."""
        gaze = torch.randn(count, 1, 3).expand(-1, 4, -1)
        future = torch.linspace(0, 1, 8).view(1, 8, 1, 1) * gaze[:, :1, None]
        return torch.zeros(count, 4, 1, 3), gaze, future

    torch.manual_seed(0)
    sizes: dict[str, Any] = dict(
        dct_coefficients=4, width=32, layers=1, graph_width=4, graph_blocks=1
    )
    model = GazeMoDiff(observe=4, horizon=8, joints=1, heads=2, dropout=0, **sizes)
    past, gaze, future = make_toy_batch(64)
    model.fit_normalization(past, gaze, future)
    futures = model.forecast(past, gaze, samples=5, steps=10)
    tensors = dict(past=past, gaze=gaze, condition=model.condition(past, gaze), forecast=futures)
    for name, tensor in tensors.items():
        print(f"{name:<10}{tuple(tensor.shape)}")

    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(301):
        loss = model.loss(*make_toy_batch(32))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 60 == 0:
            error = (model.forecast(past, gaze, samples=1, steps=10)[:, 0] - future).abs().mean()
            print(f"step {step:3}  loss {loss:.3f}  error of one sample {error:.2f}")
