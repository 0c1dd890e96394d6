"""The optimisers that --optimiser names, with their schedules: each paper's, and Muon.

Problem: Adam's updates to a matrix are dominated by a few directions, and a short run has no time
to wait for the others.

    python train.py --model gazemodiff --steps 500 --optimiser adam

Idea: Keller Jordan's Muon. Take the momentum U S V^T, and step along U V^T. Vectors and thin
matrices stay with Adam. Flag: --optimiser muon.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW

WEIGHT_DECAY, MOMENTUM = 0.1, 0.95  # Muon's usual values


class Preset(NamedTuple):
    lr: float  # the peak learning rate, unless --lr gives one
    schedule: Callable[[float], float]  # training progress (0 to 1) -> fraction of that rate
    ema_decay: float  # forecasts use an exponential moving average of the weights; 0 is none


OPTIMIZERS = {
    "adam": Preset(1e-3, lambda progress: 1, 0),  # the affect paper's
    "adam-ema": Preset(3e-4, lambda progress: 0.9 ** int(7 * progress), 0.995),  # GazeMoDiff's
    # Linear warm-up for 5% of the steps, and then linear decay to 0
    "muon": Preset(2.5e-3, lambda progress: min(progress / 0.05, (1 - progress) / 0.95), 0.98),
}


def is_muon_matrix(weight: Tensor) -> bool:
    return weight.ndim == 2 and min(weight.shape) >= 32


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """U S V^T -> about U V^T, by Newton-Schulz iteration. The constants are Jordan's."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT  # so that x x^T is the smaller square
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(5):
        # Each iteration maps a singular value s to a s + b s^3 + c s^5, which draws it towards 1.
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon takes one matrix at a time, which is slow for many small ones on a CPU.

    This one stacks the matrices of each shape, and orthogonalises them in `dtype`.
    """

    def __init__(self, matrices: list[nn.Parameter], dtype: torch.dtype) -> None:
        groups = defaultdict(list)
        for matrix in matrices:
            groups[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in groups.values()], {"lr": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights, lr = (
                [weight for weight in group["params"] if weight.grad is not None],
                group["lr"],
            )
            if not weights:
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            gradients = [weight.grad for weight in weights]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)  # one call for the whole list
            nesterov = torch._foreach_lerp(gradients, momenta, MOMENTUM)
            updates = orthogonalize_matrices(torch.stack(nesterov).to(self.dtype)).float()
            gain = (
                0.2 * max(weights[0].shape) ** 0.5
            )  # to an Adam update's size: one rate serves both
            torch._foreach_mul_(weights, 1 - lr * WEIGHT_DECAY)
            torch._foreach_sub_(weights, updates.contiguous().unbind(), alpha=lr * gain)


class Optimizer:
    """One preset: its torch optimisers, its schedule and its moving average."""

    def __init__(self, model: nn.Module, name: str, lr: float | None, dtype: torch.dtype) -> None:
        self.preset, self.weights = OPTIMIZERS[name], dict(model.named_parameters())
        self.lr = lr or self.preset.lr
        weights = list(self.weights.values())
        self.optimizers: list[torch.optim.Optimizer] = []
        if name != "muon":
            self.optimizers.append(AdamW(weights, weight_decay=0, fused=True))
            return
        if rest := [weight for weight in weights if not is_muon_matrix(weight)]:
            self.optimizers.append(
                AdamW(rest, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True)
            )
        if matrices := [weight for weight in weights if is_muon_matrix(weight)]:
            self.optimizers.append(Muon(matrices, dtype))

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def clip_grad_norm(self) -> Tensor:
        """Clip the gradient's L2 norm to 1.0, and return the unclipped norm."""
        return nn.utils.clip_grad_norm_(self.weights.values(), 1.0)

    def step(self, training_progress: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.lr * self.preset.schedule(training_progress)
            optimizer.step()

    @torch.no_grad()
    def update_ema(self, average: nn.Module, model: nn.Module, step: int) -> None:
        """The decay starts low, so that the untrained weights are soon forgotten."""
        decay = min(self.preset.ema_decay, step / (step + 10))
        torch._foreach_lerp_(list(average.parameters()), list(self.weights.values()), 1 - decay)
        for target, source in zip(average.buffers(), model.buffers()):  # such as BatchNorm's
            target.copy_(source)

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Keyed by the weights' names, so that their order in a model's code may change."""
        states = {
            weight: optimizer.state[weight]
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
        }
        return {name: states[weight] for name, weight in self.weights.items()}

    def load_state_dict(self, stored: dict[str, dict[str, Any]]) -> None:
        for name, state in self.state_dict().items():
            state.update({k: v.to(self.weights[name].device) for k, v in stored[name].items()})
