"""Each of our options does what its file says."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import train
from beyond.augment import augment_batch, jitter_posture, reverse_time
from beyond.bases import LeastSquaresFit, SineBasis
from beyond.postprocess import remove_discontinuity, remove_foot_skating, restore_bone_lengths
from beyond.residual_diffusion import DistanceObjective
from beyond.rollout import rollout_forecast
from datasets import Body, Windows
from sources.walkers import simulate_walkers
from support.forecasters import Sampling


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def windows():
    clips = simulate_walkers(subjects=3, seconds=12)
    return Windows(clips, Body.of(clips, "gaze"), observe=15, horizon=20, dense=True)


@pytest.mark.parametrize("is_mild", [False, True])
def test_augmentation_preserves_handedness_and_clip_bounds(windows, is_mild):
    def compute_forward_speed(past, _, future):  # negative, if left and right are swapped
        left, right = (past[:, -1, windows.body.names.index(f"{s}_hip")] for s in ("left", "right"))
        return torch.linalg.cross(future[:, 0, 0] - past[:, -1, 0], left - right)[:, 2]

    batch, plain = (
        augment_batch(windows, torch.arange(len(windows)), is_mild, 0.2),
        compute_forward_speed(*windows[:]),
    )
    assert torch.cat([batch.past, batch.future], dim=1).diff(dim=1).norm(dim=-1).max() < 0.5
    ratios = (compute_forward_speed(*batch) / plain)[plain > 0.003]
    assert len(ratios) > 50 and 0.6 < ratios.min() < 0.95 and 1.05 < ratios.max() < 1.5


def test_spring_removes_discontinuity_only():
    walk = torch.randn(1, 1, 3, 3) + 0.02 * torch.arange(60.0)[:, None, None]
    past, truth = walk[:, :10], walk[:, None, 10:]
    error = (remove_discontinuity(past, truth + 1, tau=6) - truth).abs().mean(dim=(0, 1, 3, 4))
    assert error[0] < 0.05 and error[-1] > 0.95


def test_bone_lengths_are_restored_around_pinned_joints():
    def compute_stretch(poses):
        return (poses.diff(dim=-2).norm(dim=-1) - past[0, -1].diff(dim=0).norm(dim=-1)).abs().mean()

    past = torch.randn(1, 2, 3, 3)
    futures = past[:, None, -1:] + 0.1 * torch.randn(1, 4, 5, 3, 3)
    free, held = (restore_bone_lengths(past, futures, (-1, 0, 1), joints) for joints in ([], [2]))
    assert compute_stretch(free) < 1e-5 and compute_stretch(held) < 0.2 * compute_stretch(futures)
    assert_close(free[..., 0, :], futures[..., 0, :])
    assert_close(held[..., 2, :], futures[..., 2, :], atol=0.01, rtol=0)


def test_sine_basis_represents_constant_velocity_exactly():
    basis = SineBasis(15, 60, 10, SimpleNamespace(fps=30, joints=4, coordinates=3))
    assert_close(basis.matrix @ basis.matrix.T, torch.eye(12))
    walks = torch.randn(8, 1, 4, 3) * torch.arange(-14, 61).clamp(min=0)[:, None, None] / 60
    basis.fit_scale(walks)
    assert_close(basis.decode_motion(basis.encode_motion(walks)), walks)


def test_least_squares_fit_meets_known_values_only():
    basis = SineBasis(4, 20, 5, SimpleNamespace(fps=30, joints=3, coordinates=2))
    known, guess = torch.full((1, 24, 3, 2), torch.nan), torch.randn(1, 2, 5, 3, 2)
    known[0, -1, 1, 0] = 7
    moved = LeastSquaresFit(basis, torch.full((5, 3, 2), 100.0), known, 0.4).project_coefficients(
        guess
    )
    assert basis.decode_motion(moved)[0, :, -1, 1, 0].tolist() == pytest.approx([7, 7], abs=0.01)
    assert_close(moved[..., 1], guess[..., 1])  # the other coordinate
    assert_close(moved[..., 2, :], guess[..., 2, :])  # another joint, as seen from the root


def test_contact_loss_penalizes_foot_more_than_hand(windows):
    def compute_loss(joint):
        error = torch.zeros_like(standing)
        error[:, :, :, joint, 0] = 0.01 * torch.arange(5)
        return DistanceObjective(contact=True).compute_loss(
            model, error, None, 0 * standing[0], standing[0]
        )

    standing = windows.pose[0].expand(1, 1, 5, -1, -1)
    identity = SimpleNamespace(decode_motion=lambda y, frames: y)
    model = SimpleNamespace(
        body=windows.body, body_size=0.5, scaled_basis=identity, loss_frames=slice(0, None, 1)
    )
    assert compute_loss(windows.body.feet[0]) > compute_loss(6) > 0


@pytest.mark.parametrize("frames", [3, 20, 21, 57])
def test_rollout_of_linear_motion_is_linear(windows, frames):
    def extrapolate_linearly(past, cue, sampling, known):
        assert_close(cue, gaze.expand_as(cue))  # the body never turns, so neither does the gaze
        ahead = past[:, -1:] + (past[:, -1:] - past[:, -2:-1]) * torch.arange(1, 21)[:, None, None]
        return ahead[:, None].expand(-1, sampling.samples, -1, -1, -1)

    speeds, gaze = torch.tensor([0.01, -0.02]).view(2, 1, 1, 1), torch.tensor([0.6, 0.8, 0])
    line = windows.pose[0].double() + speeds * torch.arange(15 + frames)[:, None, None]
    gaze = gaze.double()
    cue = gaze.expand(2, 15, 3)
    futures = rollout_forecast(
        extrapolate_linearly, windows.body, line[:, :15], cue, Sampling(3), None, frames, 20
    )
    assert_close(futures, line[:, None, 15:].expand(-1, 3, -1, -1, -1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("best", train.TEMPERATURES)
def test_temperature_minimizes_energy(best, monkeypatch):
    monkeypatch.setattr(train, "compute_validation_score", lambda _, __, value: abs(value - best))
    assert train.select_temperature(None, None) == best


def test_slow_foot_is_held_and_fast_foot_is_not():
    body = SimpleNamespace(feet=(1, 2), fps=30, size=0.5)
    speeds = torch.tensor([0.03, 0.03, 2.0])[:, None] * torch.tensor([1.0, 0, 0])  # m/s: (J, C)
    futures = (torch.arange(1, 21)[:, None, None] / 30 * speeds)[None, None]
    planted = remove_foot_skating(torch.zeros(1, 2, 3, 3), futures, body)
    assert planted[0, 0, -1, 1, 0] < 0.1 * futures[0, 0, -1, 1, 0]
    torch.testing.assert_close(planted[..., [0, 2], :], futures[..., [0, 2], :])


def test_posture_jitter_preserves_root_and_bone_lengths(windows):
    def compute_lengths(poses):
        return (poses - poses[:, :, list(windows.body.parents)])[:, :, 1:].norm(dim=-1)

    batch = windows[:8]
    jittered = jitter_posture(batch, windows.body, 0.1)
    assert_close(compute_lengths(jittered.future), compute_lengths(batch.future))
    assert_close(jittered.past[:, :, 0], batch.past[:, :, 0])
    assert (jittered.past - batch.past).norm(dim=-1).mean() > 0.02


def test_time_reversal_flips_windows_and_hides_cue(windows):
    batch, flipped = windows[:4], reverse_time(windows[:4], 0.5)
    assert flipped.past[:2].equal(batch.future[:2].flip(1)[:, :15])
    assert flipped.cue[:2].isnan().all() and flipped.future[2:].equal(batch.future[2:])
