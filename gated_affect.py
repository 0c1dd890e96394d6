"""The Gated Affect Transformer (`--model gat`) and its two baselines (`concat`, `pose`).

"GAT" here has nothing to do with the graph attention network in gat_fusion.py.

A face may announce a gesture, or be misread. So each observed frame gets one number, the gate,
that says how much of its token comes from facial affect and how much from pose. A small
Transformer reads the tokens, and a linear head turns the last one into the whole future.

Paper: Huang, "Learning When to Listen", arXiv:2607.00296. The text that we have has lost its
equations, so Eq. 1-5 are reconstructed from its prose. Try `python gated_affect.py`.
`--recipe paper` trains this file as it stands. The default recipe, beyond/residual_affect.py, calls
the same `forecast` on rescaled inputs, and has a loss of its own.

Axes: B batch, H observed frames, F future frames, J joints, C coordinates, A cue width, D width.
"""

from typing import Any

import torch
from torch import Tensor, nn


class GatedAffectTransformer(nn.Module):
    def __init__(
        self,
        observe: int = 30,  # H
        horizon: int = 30,  # F
        joints: int = 33,  # J
        coordinates: int = 2,  # C
        cue_dim: int = 8,  # A
        width: int = 128,  # D
        layers: int = 2,
        heads: int = 4,
        dropout: float = 0.1,  # the paper states no rate
        dropout_class: type[nn.Dropout] = nn.Dropout,
        joint_features: int
        | None = None,  # inputs for each joint, if they are not its C coordinates
    ) -> None:
        super().__init__()
        self.embed_pose = nn.Linear(joints * (joint_features or coordinates), width)
        self.embed_affect = nn.Linear(cue_dim, width)
        self.gate = nn.Linear(2 * width, 1)
        self.position = nn.Parameter(0.2 * torch.randn(observe, width))  # the paper names no kind
        layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout, batch_first=True)
        layer.dropout = layer.dropout1 = layer.dropout2 = dropout_class(dropout)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, horizon * joints * coordinates)
        nn.init.zeros_(self.head.weight)  # the paper states no initialisation
        nn.init.zeros_(self.head.bias)
        self.future_shape = (horizon, joints, coordinates)

    def fuse_embeddings(self, past: Tensor, affect: Tensor) -> tuple[Tensor, Tensor]:
        """Interpolate pose and affect in each frame. Return the tokens and the gate in (0, 1)."""
        # Eq. 1: p = W pose + b
        p = self.embed_pose(past.flatten(2))  # (B, H, J, C) -> (B, H, D)
        # Eq. 2: a = W affect + b
        a = self.embed_affect(affect)  # (B, H, A) -> (B, H, D)
        # Eq. 3: g = sigmoid(W [p ; a] + b)
        g = self.gate(torch.cat([p, a], dim=-1)).sigmoid()  # (B, H, 1)
        # Eq. 4: z = (1 - g) p + g a
        return (1 - g) * p + g * a, g  # (B, H, D), (B, H, 1)

    def tokens(self, past: Tensor, affect: Tensor) -> Tensor:
        """Compute the input tokens (B, H, D). The baselines override only this method."""
        z, _ = self.fuse_embeddings(past, affect)
        return z

    def forecast(self, past: Tensor, affect: Tensor) -> Tensor:
        # Eq. 5: future = W Transformer(z + position)[last] + b
        encoded = self.encoder(self.tokens(past, affect) + self.position)  # (B, H, D)
        return self.head(encoded[:, -1]).unflatten(1, self.future_shape)  # (B, F, J, C)

    def loss(self, past: Tensor, affect: Tensor, future: Tensor) -> Tensor:
        return (self.forecast(past, affect) - future).square().mean()

    def compute_gates(self, past: Tensor, affect: Tensor) -> Tensor | None:
        """Return Eq. 3's gate in each observed frame (B, H). The baselines have none."""
        return self.fuse_embeddings(past, affect)[1].mean(dim=-1) if hasattr(self, "gate") else None


# The baselines: the same Transformer without the gate ---------------------------------------------


class ConcatTransformer(GatedAffectTransformer):
    """Early fusion: affect is averaged over the window and appended to every pose."""

    def __init__(self, **sizes: Any) -> None:
        super().__init__(**sizes)
        del self.gate
        self.embed_affect.register_parameter("bias", None)  # embed_pose has the one b

    def tokens(self, past: Tensor, affect: Tensor) -> Tensor:
        average = affect.mean(dim=1, keepdim=True)  # (B, 1, A)
        # W [pose ; average] + b = (W1 pose + b) + W2 average
        return self.embed_pose(past.flatten(2)) + self.embed_affect(average)  # (B, H, D)


class PoseTransformer(GatedAffectTransformer):
    """The pose-only baseline."""

    def __init__(self, **sizes: Any) -> None:
        super().__init__(**sizes)
        del self.gate, self.embed_affect

    def tokens(self, past: Tensor, affect: Tensor) -> Tensor:
        return self.embed_pose(past.flatten(2))  # (B, H, D)


if __name__ == "__main__":

    def make_toy_batch() -> tuple[Tensor, Tensor, Tensor]:
        """A still body starts to drift, and only the affect determines the direction."""
        affect = torch.randn(32, 1, 2).expand(-1, 10, -1)
        drift = torch.linspace(0, 1, 5).view(1, 5, 1, 1) * affect[:, :1, None]
        pose = 0.1 * torch.randn(32, 1, 3, 2)
        return pose.expand(-1, 10, -1, -1), affect, pose + drift

    torch.manual_seed(0)
    model = GatedAffectTransformer(observe=10, horizon=5, joints=3, cue_dim=2, width=32)
    past, affect, future = make_toy_batch()
    z, g = model.fuse_embeddings(past, affect)
    tensors = dict(
        past=past, affect=affect, gate=g, tokens=z, forecast=model.forecast(past, affect)
    )
    for name, tensor in tensors.items():
        print(f"{name:<9}{tuple(tensor.shape)}")

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(151):
        loss = model.loss(*make_toy_batch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 30 == 0:
            _, g = model.fuse_embeddings(past, affect)
            print(f"step {step:3}  loss {loss:.4f}  mean gate {g.mean():.2f}")
