"""beyond/mlp.py: shapes, rigid bones, continuity, and what winner-takes-all training learns."""

from types import SimpleNamespace

import pytest
import torch

from beyond.mlp import HYPOTHESIS_COUNT, MultiHypothesisMLP
from sources.files import InputError

CHAIN = (-1, 0, 1, 2)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def build_model(past, cue, future, parents=None):
    (_, observe, joints, coordinates), body = past.shape, SimpleNamespace(parents=parents)
    sizes = observe, future.shape[1], joints, coordinates, cue.shape[2]
    model = MultiHypothesisMLP(*sizes, body, width=16, layers=1)
    model.fit_normalization(past, cue, future)
    return model


def train_model(model, sample_batch, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        optimizer.zero_grad()
        model.loss(*sample_batch(32)).backward()
        optimizer.step()
    model.eval()


def make_chain_batch(lengths, observe=5, horizon=20, count=8):
    """A travelling root, and a chain of swinging bones of these `lengths` (frames or 1, 3, 1)."""
    time = torch.linspace(0, 1, observe + horizon).view(1, -1, 1, 1)
    vectors = torch.randn(count, 1, 4, 3) + time * torch.randn(count, 1, 4, 3)
    bones = lengths * torch.nn.functional.normalize(vectors[:, :, 1:], dim=-1)
    poses = torch.cat([vectors[:, :, :1], bones], dim=2).cumsum(dim=2)
    return poses[:, :observe], torch.zeros(count, observe, 0), poses[:, observe:]


def make_line_batch(direction, cue):
    """One joint stands for 2 frames, and then moves by `direction` (B,) along x in 6 frames."""
    future = torch.zeros(len(direction), 6, 1, 2)
    future[:, :, 0, 0] = direction[:, None] * torch.arange(1, 7) / 6
    return torch.zeros(len(direction), 2, 1, 2), cue, future


@pytest.mark.parametrize(
    ("observe", "horizon", "joints", "coordinates", "cue_dim", "parents"),
    [
        (2, 1, 1, 2, 0, None),
        (2, 3, 1, 3, 2, (-1,)),
        (4, 7, 2, 3, 3, (-1, 0)),
        (9, 30, 5, 2, 7, None),
        (5, 13, 4, 3, 0, (-1, 2, 0, -1)),  # a child before its parent, and a second root
    ],
)
def test_any_body_has_finite_gradients_and_forecasts(
    observe, horizon, joints, coordinates, cue_dim, parents
):
    past, future = torch.randn(3, observe + horizon, joints, coordinates).split(
        [observe, horizon], dim=1
    )
    cue = torch.randn(3, observe, cue_dim)
    model = build_model(past, cue, future, parents)
    model.loss(past, cue, future).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    futures = model.eval().forecast(past, cue, 50)
    assert futures.shape == (3, 50, horizon, joints, coordinates)
    assert futures.isfinite().all()


def test_rigid_bones_keep_their_length_and_root_travels():
    lengths = torch.tensor([[0.4], [0.0], [0.25]])
    past, cue, future = make_chain_batch(lengths)
    model = build_model(past, cue, future, CHAIN)
    model.loss(past, cue, future).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())

    futures = model.eval().forecast(1.1 * past, cue, 50)  # a taller person than in training
    assert (futures.diff(dim=3).norm(dim=4, keepdim=True) - 1.1 * lengths).abs().max() < 1e-4
    root_distance = futures[..., 0, :].norm(dim=-1)
    assert root_distance.std(dim=1).min() > 1e-3


def test_only_bones_of_constant_length_are_rigid():
    lengths = torch.full((25, 3, 1), 0.3)
    lengths[:, 1, 0] = torch.linspace(0.2, 0.4, 25)
    model = build_model(*make_chain_batch(lengths), CHAIN)
    assert model.is_rigid.flatten().tolist() == [False, True, False, True]


def test_futures_start_at_last_observed_pose():
    past, cue, future = make_chain_batch(0.3, horizon=1000, count=2)
    futures = build_model(past, cue, future, CHAIN).eval().forecast(past, cue, 50)
    displacement = (futures - past[:, None, -1:]).norm(dim=-1).mean(dim=(0, 1, 3))  # (F,)
    assert displacement[0] < 0.03 * displacement[-1]


def test_forecast_is_deterministic_prefix_and_independent_of_batch():
    past, cue, future = make_chain_batch(0.3)
    model = build_model(past, cue, future, CHAIN).eval()
    expected = model.forecast(past, cue, HYPOTHESIS_COUNT)[2:3, :7]
    torch.testing.assert_close(model.forecast(past[2:3], cue[2:3], 7), expected, atol=1e-4, rtol=0)
    assert "designed set" in model.get_sampling_metadata(7)


def test_too_many_samples_raise_input_error():
    past, cue, future = make_chain_batch(0.3)
    with pytest.raises(InputError, match=r"--samples 51.* 50"):
        build_model(past, cue, future, CHAIN).forecast(past, cue, 51)


def test_loss_and_forecast_stay_on_model_device():
    batch = make_chain_batch(0.3)
    model = build_model(*batch, CHAIN).to("meta")
    past, cue, future = (tensor.to("meta") for tensor in batch)
    model.fit_normalization(past, cue, future)
    assert model.loss(past, cue, future).is_meta
    assert model.forecast(past, cue, 5).is_meta


def test_training_covers_both_modes():
    def sample_batch(count):
        return make_line_batch(torch.randn(count).sign(), torch.zeros(count, 2, 0))

    model = build_model(*sample_batch(64))
    train_model(model, sample_batch, 80)
    past, cue, _ = sample_batch(1)
    final_x = model.forecast(past, cue, 50)[0, :, -1, 0, 0]
    # A regression to the mean would be 1 away from both.
    assert (final_x - 1).abs().min() < 0.1
    assert (final_x + 1).abs().min() < 0.1


def test_training_uses_cue():
    def sample_batch(count):
        direction = torch.randn(count).sign()
        return make_line_batch(direction, direction.view(-1, 1, 1).expand(-1, 2, 1))

    model = build_model(*sample_batch(64))
    train_model(model, sample_batch, 300)
    past, cue, future = sample_batch(16)
    error = model.forecast(past, cue, 50) - future[:, None]
    assert error[:, :, -1].norm(dim=-1).mean() < 0.5  # about 1 for a model that ignores the cue
