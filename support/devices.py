"""Where the arithmetic runs: the device, the precision, the random numbers and the processes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from sources.files import InputError
from support.cli import Parser

HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def add_device_flag(parser: Parser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1 or mps (default: CUDA if any, or CPU)")


def select_device(name: str | None) -> torch.device:
    available = {f"cuda:{index}" for index in range(torch.cuda.device_count())} | {"cpu"}
    available |= {"mps"} if torch.backends.mps.is_available() else set()
    name = name or ("cuda" if "cuda:0" in available else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun numbers its processes
    if name not in available:
        choices = ", ".join(sorted(available))
        raise InputError(f"--device {name}: not available here; choose from {choices}")
    return torch.device(name)


def select_dtype(device: torch.device, precision: str, is_wide: bool = True) -> torch.dtype:
    """By default, bfloat16 on CPUs with instructions for it, if the matrices are wide enough."""
    is_faster = is_wide and HAS_BFLOAT16 and device.type == "cpu"
    uses_bfloat16 = is_faster if precision == "auto" else precision == "bfloat16"
    return torch.bfloat16 if uses_bfloat16 else torch.float32


class FastDropout(nn.Dropout):
    """Drawing nn.Dropout's masks is a third of a paper-size update on a CPU.

    This splits each 64-bit random number into 8 bytes, so it rounds the rate to 256ths.
    """

    def forward(self, x: Tensor) -> Tensor:
        threshold = round(256 * self.p)
        if not self.training or not threshold:
            return x
        words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64, device=x.device)
        octets = words.random_(-(2**63), None).view(torch.uint8)[: x.numel()].view(x.shape)
        return x * (octets >= threshold).to(x.dtype).mul_(256 / (256 - threshold))


def set_seed(seed: int, device: torch.device) -> None:
    """torch.manual_seed visits every kind of device, which takes a millisecond."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from this seed, and then restore the generators of the CPU and of `device`."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        set_seed(seed, device)
        yield


# Several processes, under torchrun ----------------------------------------------------------------


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def get_rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


def wrap_ddp(model: nn.Module) -> nn.Module:
    """Under torchrun, return a model whose backward pass averages all processes' gradients."""
    if not is_distributed():
        return model
    return DistributedDataParallel(model, find_unused_parameters=True)


def broadcast_result[T](function: Callable[[], T]) -> T:
    """Call `function` in the first process only, and return its result in all."""
    results: list[Any] = [function() if get_rank() == 0 else None]
    if is_distributed():
        distributed.broadcast_object_list(results)
    return results[0]
