"""GazeMoDiff, first half: graph attention fuses the observed gaze and pose into a condition.

"GAT" here means graph attention network. It has nothing to do with `--model gat`, the Gated Affect
Transformer in gated_affect.py.

The DCT coefficients of the past form one complete graph, and the joints another. In a graph layer,
each coefficient attends to the other coefficients, and then each joint to the other joints. Gaze is
one more node beside the joints, so every joint can attend to the gaze direction.

Paper: Yan, Hu, Schmitt and Bulling, "GazeMoDiff", arXiv:2312.12090; equations as in its supplement.
Axes: B batch, L DCT coefficients, J joints, N nodes, C coordinates, A cue width, D width.
Try `python gat_fusion.py`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

HEADS = 4
SLOPE = 0.2  # LeakyReLU's negative slope


class GraphAttention(nn.Module):
    """Attention on a complete graph, whose nodes lie along axis 1: (B, N, ...) -> (B, N, ...).

    Our h is the paper's h'. It prints the spatial case; in the temporal, nodes are coefficients.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.a = nn.Linear(features, 2 * HEADS, bias=False)  # each head's a, as two halves a1, a2

    def compute_attention(self, h: Tensor) -> Tensor:
        # Eq. 4: alpha_ik = softmax_k LeakyReLU(a . [h_i ; h_k])
        # a . [h_i ; h_k] = a1 . h_i + a2 . h_k, so the N^2 concatenated pairs are never built.
        products = self.a(h).transpose(1, 2)  # (B, 2 heads, N)
        source, target = products.chunk(2, dim=1)  # a1 . h_i and a2 . h_k: (B, heads, N) each
        scores = leaky_relu(source[..., :, None] + target[..., None, :], SLOPE)  # (B, heads, N, N)
        return scores.softmax(dim=-1)

    def forward(self, nodes: Tensor) -> Tensor:
        h = nodes.flatten(2)  # (B, N, features)
        # Eq. 3: out_i = LeakyReLU(mean_heads sum_k alpha_ik h_k)
        # All heads weigh the same h, so their weights can be averaged first.
        weights = self.compute_attention(h).mean(dim=1)  # (B, N, N)
        aggregated = leaky_relu(weights @ h, SLOPE)  # (B, N, features)
        # Correction: a residual. In Eq. 4's softmax a1 . h_i all but cancels, so every node gets
        # nearly the same weights, and Eq. 3 alone would make the nodes equal.
        return (h + aggregated).view(nodes.shape)


class GraphLayer(nn.Module):
    """Attention over coefficients ("temporal"), a shared linear map, then nodes ("spatial")."""

    def __init__(self, coefficients: int, nodes: int, width_in: int, width_out: int) -> None:
        super().__init__()
        self.temporal = GraphAttention(nodes * width_in)
        self.features = nn.Linear(width_in, width_out, bias=False)
        self.spatial = GraphAttention(coefficients * width_out)

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(self.temporal(x))  # (B, L, N, width_out)
        return self.spatial(x.transpose(1, 2)).transpose(1, 2)


class GraphNetwork(nn.Module):
    """Project C to D, apply residual graph blocks, project back to C, and add the input.

    Departure: the authors repeat the L coefficients to 2 L inside the blocks, and their LayerNorm
    spans coefficients and nodes as well as features. Ours spans the features alone.
    """

    def __init__(
        self,
        coefficients: int,
        nodes: int,
        coordinates: int,
        width: int,
        blocks: int,
        dropout: nn.Module,
    ) -> None:
        super().__init__()
        self.input_layer = GraphLayer(coefficients, nodes, coordinates, width)
        self.blocks = nn.ModuleList()
        for _ in range(blocks):
            layer = GraphLayer(coefficients, nodes, width, width)
            block = nn.Sequential(layer, nn.LayerNorm(width), nn.Tanh(), dropout)
            self.blocks.append(block)
        self.output_layer = GraphLayer(coefficients, nodes, width, coordinates)
        nn.init.zeros_(self.output_layer.features.weight)  # start as the identity

    def forward(self, x: Tensor) -> Tensor:
        h = self.input_layer(x)  # (B, L, N, C) -> (B, L, N, D)
        for block in self.blocks:
            h = h + block(h)
        return x + self.output_layer(h)  # (B, L, N, C)


def make_convolution(width_in: int, width_out: int) -> nn.Module:
    return nn.Conv1d(width_in, width_out, kernel_size=3, padding=1, padding_mode="replicate")


class GazeEncoder(nn.Module):
    """Four convolutions along the coefficients make gaze a node: (B, L, 1, A) -> (B, L, 1, C)."""

    def __init__(self, coefficients: int, cue_dim: int, coordinates: int, width: int = 32) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width_in in (cue_dim, width, width):
            layers += [
                make_convolution(width_in, width),
                nn.LayerNorm([width, coefficients]),
                nn.Tanh(),
            ]
        self.layers = nn.Sequential(*layers, make_convolution(width, coordinates), nn.Tanh())

    def forward(self, gaze: Tensor) -> Tensor:
        return self.layers(gaze[:, :, 0].mT).mT[:, :, None]  # Conv1d expects (B, channels, L)


class GazePoseFusion(nn.Module):
    """Alg. 1's GazePoseFuse. The paper's "w/o gaze" model is the same graph, one node fewer."""

    def __init__(
        self,
        coefficients: int,  # L
        joints: int,  # J
        coordinates: int,  # C
        cue_dim: int,  # A: 3 for gaze, 0 without
        width: int,  # D
        blocks: int,
        dropout: nn.Module,
    ) -> None:
        super().__init__()
        self.pose_encoder = GraphNetwork(coefficients, joints, coordinates, width, 1, dropout)
        self.gaze_encoder = GazeEncoder(coefficients, cue_dim, coordinates) if cue_dim else None
        nodes = joints + 1 if cue_dim else joints
        self.fusion = GraphNetwork(coefficients, nodes, coordinates, width, blocks, dropout)

    def forward(self, pose: Tensor, gaze: Tensor) -> Tensor:
        nodes = self.pose_encoder(pose)  # (B, L, J, C)
        if self.gaze_encoder is not None:
            nodes = torch.cat([nodes, self.gaze_encoder(gaze)], dim=2)  # (B, L, J + 1, C)
        return self.fusion(nodes)


if __name__ == "__main__":

    def make_toy_batch() -> tuple[Tensor, Tensor, Tensor]:
        """Each of four joints is to move along the gaze, which reaches it only by attention."""
        pose, gaze = 0.3 * torch.randn(16, 5, 4, 3), torch.randn(16, 1, 1, 3).expand(-1, 5, -1, -1)
        return pose, gaze, pose + 0.5 * gaze

    torch.manual_seed(0)
    model = GazePoseFusion(5, 4, 3, cue_dim=3, width=8, blocks=1, dropout=nn.Identity())
    pose, gaze, target = make_toy_batch()
    for name, tensor in dict(pose=pose, gaze=gaze, fused=model(pose, gaze)).items():
        print(f"{name:<6}{tuple(tensor.shape)}")

    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(151):
        pose, gaze, target = make_toy_batch()
        loss = (model(pose, gaze)[:, :, :4] - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 30 == 0:
            print(f"step {step:3}  loss {loss:.4f}")
