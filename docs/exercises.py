"""Four pieces for you to write, each above the test that checks it. exercises.md has our solutions.

    pytest docs/exercises.py            all four, which fail until you have written them
    pytest docs/exercises.py -k gate    one

Axes: B batch, H observed frames, T frames, L DCT coefficients, D width.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.testing import assert_close

import dct
import diffusion
import gated_affect


def dct_matrix(frames: int, count: int) -> Tensor:
    """(L, T). Row l is cos(pi l (t + 1/2) / T) for t = 0 .. T - 1, scaled to length 1."""
    raise NotImplementedError("exercise 1")


def test_dct() -> None:
    for frames, count in ((8, 8), (75, 10)):
        basis = dct_matrix(frames, count)
        assert basis.shape == (count, frames)
        assert_close(basis @ basis.T, torch.eye(count), msg="the rows are not orthonormal")
        assert_close(basis, dct.dct_matrix(frames, count))


def gated_mix(p: Tensor, a: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Pose tokens p and affect tokens a (B, H, D), weight (1, 2 D) and bias (1,) -> (B, H, D).

    The gate is the sigmoid of a linear map of [p ; a]. It is the share that comes from a.
    """
    raise NotImplementedError("exercise 2")


def test_gate() -> None:
    torch.manual_seed(0)
    model = gated_affect.GatedAffectTransformer(width=8)
    past, affect = torch.randn(2, 30, 33, 2), torch.randn(2, 30, 8)
    p, a = model.embed_pose(past.flatten(2)), model.embed_affect(affect)
    weight, bias = model.gate.weight, model.gate.bias
    assert_close(gated_mix(p, a, weight, bias - 100), p, msg="a closed gate must give the pose")
    assert_close(gated_mix(p, a, weight, bias), model.tokens(past, affect))


def ddim_step(y_t: Tensor, clean: Tensor, abar_t: float, abar_s: float) -> Tensor:
    """The DDIM step from timestep t down to s, given the x0-prediction `clean`.

    Eq. 9 says y_t = sqrt(abar_t) clean + sqrt(1 - abar_t) eps. Keep that eps, at timestep s.
    """
    raise NotImplementedError("exercise 3")


def test_step() -> None:
    torch.manual_seed(0)
    y_t, clean = torch.randn(2, 10, 3)
    assert_close(ddim_step(y_t, clean, 0.3, 1.0), clean, msg="at timestep 0 no noise may be left")
    assert_close(ddim_step(y_t, clean, 0.3, 0.3), y_t, msg="a step of no length must not move")
    assert_close(ddim_step(y_t, clean, 0.3, 0.8), diffusion.step_down(y_t, clean, 0.3, 0.8, eta=0))


def guided(guess: Callable, weight: float, y: Tensor, t: int, condition: Tensor) -> Tensor:
    """Classifier-free guidance. `guess(y, t, condition)` predicts x0; zeros are no condition.

    Weight 0 is the unconditional prediction, 1 is the conditional one, and more extrapolates.
    """
    raise NotImplementedError("exercise 4")


def test_guidance() -> None:
    def predict_x0(y: Tensor, t: int, condition: Tensor) -> Tensor:
        return y + t * condition.square()

    y, condition = torch.tensor([1.0, -1.0]), torch.tensor([1.0, 2.0])
    for weight, expected in ((0, [1.0, -1.0]), (1, [3.0, 7.0]), (2.5, [6.0, 19.0])):
        assert_close(guided(predict_x0, weight, y, 2, condition), torch.tensor(expected))
