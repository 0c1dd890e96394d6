"""Our Muon against the SVD, and against PyTorch's own."""

import pytest
import torch
from torch import nn

from beyond.optimizers import MOMENTUM, WEIGHT_DECAY, Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_values(shape):
    torch.manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    inner = u.mT @ orthogonalize_matrices(u * torch.logspace(1, -1, 8) @ vh) @ vh.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(inner, torch.diag_embed(sizes), atol=1e-3, rtol=0)
    assert sizes.min() > 0.65 and sizes.max() < 1.25  # from a range of 100 to 1


def test_muon_matches_torch_muon():
    torch.manual_seed(0)
    start = torch.randn(32, 48)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    settings = dict(weight_decay=WEIGHT_DECAY, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw")
    optimizers = Muon([ours], torch.float32), torch.optim.Muon([theirs], **settings)
    for _ in range(3):
        gradient = torch.randn(32, 48)
        for weight, optimizer in zip((ours, theirs), optimizers):
            weight.grad, optimizer.param_groups[0]["lr"] = gradient.clone(), 0.01
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # theirs rounds to bfloat16
