"""The discrete cosine transform: a motion as a few smooth waves instead of many frames.

Bodies move smoothly, so the L = 10 lowest frequencies describe 75 frames well. GazeMoDiff works on
those L coefficients throughout (supplement, section 1.1, where they are "the first L rows"). That
gives fewer tokens, and a forecast that cannot jitter.

Axes: B batch, H observed frames, F future frames, T = H + F, L DCT coefficients, J joints,
C coordinates. Time is always the third axis from the end. Try `python dct.py`.
"""

import math

import torch
from torch import Tensor


def dct_matrix(frames: int, coefficients: int) -> Tensor:
    """The truncated orthonormal DCT-II matrix (L, T): the paper's D_L."""
    # D[l, t] = sqrt(2 / T) cos(pi l (t + 1/2) / T), with row 0 divided by sqrt(2)
    frequency = torch.arange(coefficients, dtype=torch.float64)[:, None]  # (L, 1)
    time = torch.arange(frames, dtype=torch.float64)  # (T,)
    basis = math.sqrt(2 / frames) * torch.cos(math.pi * frequency * (time + 0.5) / frames)  # (L, T)
    basis[0] /= math.sqrt(2)
    basis[frames:] = 0  # T frames have only T different cosines
    return basis.float()


def dct(motion: Tensor, basis: Tensor) -> Tensor:
    with torch.autocast(motion.device.type, enabled=False):
        # Eq. 1: Y = D X, in float32, as bfloat16 would round positions to centimetres
        coefficients = basis @ motion.flatten(-2)  # (B, T, J C) -> (B, L, J C)
    return coefficients.unflatten(-1, motion.shape[-2:])  # (B, L, J, C)


def idct(coefficients: Tensor, basis: Tensor) -> Tensor:
    # Eq. 2: X = D^T Y. It is exact only for L = T; otherwise it is a low-pass projection of X.
    return dct(coefficients, basis.T)  # (B, L, J, C) -> (B, T, J, C)


def pad_last_frame(past: Tensor, frames: int) -> Tensor:
    """Alg. 1's Pad: the future is unknown, so repeat the last observed frame up to `frames`."""
    last = past.shape[-3] - 1
    index = torch.arange(frames, device=past.device).clamp(max=last)  # 0 1 .. H-1 H-1 .. H-1
    return past.index_select(-3, index)  # (B, H, J, C) -> (B, T, J, C)


if __name__ == "__main__":
    time = torch.linspace(0, 2.5, 75).view(1, 75, 1, 1)
    motion = torch.cat([time, 0.3 * torch.sin(6 * time)], dim=-1)  # a joint that bobs as it moves
    basis = dct_matrix(frames=75, coefficients=10)
    print("motion", motion.shape, "-> coefficients", dct(motion, basis).shape)

    # Eq. 1 gives the least-squares fit, so gradient descent finds the same coefficients.
    learned = torch.zeros(1, 10, 1, 2, requires_grad=True)
    optimizer = torch.optim.SGD([learned], lr=0.1)
    for step in range(41):
        loss = (idct(learned, basis) - motion).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            distance = (learned - dct(motion, basis)).norm()
            print(f"step {step:2}  loss {loss:7.3f}  distance from Eq. 1 {distance:.3f}")
