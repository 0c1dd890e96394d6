"""Each piece against an independent answer. `pytest test_all.py` takes a few seconds.

Where the code uses a fast form of an equation, the test holds the printed one, written slowly and
literally. Only the last test trains. `pytest` also runs the tests in tests/.
"""

import json
import math
from itertools import combinations

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm, leaky_relu
from torch.testing import assert_close

import datasets
import evaluate
import sample
import train
from beyond.augment import turn_and_mirror
from dct import dct, dct_matrix, idct, pad_last_frame
from diffusion import (
    LEVELS,
    EfficientAttention,
    FiLM,
    GazeMoDiff,
    HumanMAC,
    add_noise,
    cosine_schedule,
    spaced_levels,
)
from gat_fusion import HEADS, GraphAttention
from gated_affect import ConcatTransformer, GatedAffectTransformer, PoseTransformer
from sources.files import InputError
from sources.loading import write_clips
from sources.talkers import simulate_talkers
from sources.walkers import simulate_walkers
from support.reporting import average_scores


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


# dct.py -------------------------------------------------------------------------------------------


def test_dct_matches_defining_sum():
    motion = torch.randn(1, 12, 2, 3)
    for row, ours in enumerate(dct(motion, dct_matrix(12, 5))[0]):
        total = sum(motion[0, t] * math.cos(math.pi * row * (2 * t + 1) / 24) for t in range(12))
        assert_close(ours, total * math.sqrt((2 if row else 1) / 12))


def test_idct_inverts_full_basis_and_projects_truncated_basis():
    motion, full, short = torch.randn(1, 12, 2, 3), dct_matrix(12, 12), dct_matrix(12, 4)
    assert_close(idct(dct(motion, full), full), motion)
    smooth = idct(dct(motion, short), short)
    assert_close(dct(smooth, full), dct(motion, full) * (torch.arange(12) < 4)[:, None, None])


def test_padding_repeats_last_frame():
    assert pad_last_frame(torch.arange(3.0).view(1, 3, 1, 1), 5).flatten().tolist() == [
        0,
        1,
        2,
        2,
        2,
    ]


# gat_fusion.py ------------------------------------------------------------------------------------


def test_graph_attention_matches_equations_3_and_4():
    layer, h = GraphAttention(6), torch.randn(5, 6)
    vectors = torch.cat([layer.a.weight[:HEADS], layer.a.weight[HEADS:]], dim=1)
    for i, ours in enumerate(layer(h[None])[0]):
        total = 0
        for a in vectors:
            scores = [leaky_relu(a @ torch.cat([h[i], h[k]]), 0.2).exp() for k in range(5)]
            total += sum(scores[k] / sum(scores) * h[k] for k in range(5))
        assert_close(ours, h[i] + leaky_relu(total / HEADS, 0.2))


def test_graph_attention_keeps_nodes_distinct():
    nodes = torch.randn(1, 21, 30)
    assert GraphAttention(30)(nodes).std(dim=1).mean() > 0.9 * nodes.std(dim=1).mean()


# diffusion.py -------------------------------------------------------------------------------------


def make_tiny_gazemodiff(denoiser):
    """4 + 8 frames of 2 joints, as 5 coefficients, with a plain function as the denoiser."""
    model = GazeMoDiff(
        4, 8, joints=2, dct_coefficients=5, width=8, layers=1, graph_width=4, graph_blocks=1
    )
    model.denoiser.forward = denoiser
    return model.eval()


def test_efficient_attention_matches_equations_5_and_6():
    layer, x, source = EfficientAttention(8, heads=2), torch.randn(5, 8), torch.randn(7, 8)
    q, (k, v) = layer.query(x), layer.key_value(source).chunk(2, dim=-1)
    v, halves = layer_norm(v, (8,)), (slice(0, 4), slice(4, 8))
    heads = [q[:, h].softmax(dim=1) @ (k[:, h].softmax(dim=0).T @ v[:, h]) for h in halves]
    assert_close(layer(x, source), torch.cat(heads, dim=1))


def test_film_matches_equation_7_and_starts_at_zero():
    film, y, hint = FiLM(6, nn.Identity()), torch.randn(6), torch.randn(6)
    assert not film(y, hint).any()
    nn.init.eye_(film.out.weight)
    normalised = (y - y.mean()) / (y.var(correction=0) + 1e-5).sqrt()
    w_and_b = film.scale_and_shift.weight @ hint + film.scale_and_shift.bias
    for feature, ours in enumerate(film(y, hint)):
        x = (1 + w_and_b[feature]) * normalised[feature] + w_and_b[6 + feature]
        assert_close(ours, x / (1 + (-x).exp()))


def test_schedule_matches_nichol_and_dhariwal():
    abar, f = cosine_schedule(), lambda t: math.cos((t / 1500 + 0.008) / 1.008 * math.pi / 2) ** 2
    assert abar[:-1].tolist() == pytest.approx([f(t) / f(0) for t in range(1500)])
    assert 0 < abar[1500] < 1e-8  # pure noise, but sampling can still divide by it
    assert spaced_levels(3) == [1500, 1000, 500, 0]


def test_closed_form_noising_matches_markov_chain():
    abar, start = cosine_schedule(), torch.full((10_000,), 3.0)
    slowly = start
    for t in range(1, 901):
        alpha = abar[t] / abar[t - 1]
        slowly = alpha.sqrt() * slowly + (1 - alpha).sqrt() * torch.randn_like(start)
    at_once = add_noise(start, abar[900], torch.randn_like(start))
    assert_close(torch.std_mean(at_once), torch.std_mean(slowly), atol=0.03, rtol=0)


@pytest.mark.parametrize("miss", [0, 0.5])
def test_loss_is_squared_error_of_predicted_noise(miss):
    motion, gaze, levels = torch.randn(500, 12, 2, 3), torch.randn(500, 4, 3), []

    def predict_exact_noise(y_t, condition, t):
        levels.append(t)
        abar = cosine_schedule()[t][..., None, None, None].float()
        clean = dct(motion, dct_matrix(12, 5))[:, None]
        return (y_t - abar.sqrt() * clean) / (1 - abar).sqrt() + miss

    loss = make_tiny_gazemodiff(predict_exact_noise).loss(motion[:, :4], gaze, motion[:, 4:])
    assert loss.item() == pytest.approx(miss**2, abs=1e-5)
    assert 1 <= levels[0].min() < 30 and LEVELS - 30 < levels[0].max() <= LEVELS


@pytest.mark.parametrize(("steps", "eta"), [(LEVELS, 1), (200, 0)], ids=["DDPM", "DDIM"])
def test_sampler_with_exact_noise_predictor_reproduces_gaussian(steps, eta):
    mean, deviation, schedule = 2.0, 0.5, cosine_schedule()

    def predict_expected_noise(y, condition, t):  # E[eps | y]
        abar = schedule[t].item()
        return (1 - abar) ** 0.5 * (y - abar**0.5 * mean) / (abar * deviation**2 + 1 - abar)

    model, y = make_tiny_gazemodiff(predict_expected_noise), torch.randn(1, 150, 5, 2, 3)
    guess, nothing = lambda y, t: model.guess_clean(y, t, None), torch.zeros(1, 1, 1)
    *_, rows = model.denoise(y, 0 * y, nothing, guess, spaced_levels(steps), eta)
    assert (rows.mean().item(), rows.std().item()) == pytest.approx((mean, deviation), abs=0.025)


def test_masked_completion_matches_equation_8():
    model, (y, known, guess) = make_tiny_gazemodiff(None), torch.randn(3, 1, 1, 5, 2, 3)
    M, D = (torch.rand(12, 2, 3) < 0.5).float(), dct_matrix(12, 5)
    *_, rows = model.denoise(y, known, M, lambda y, t: guess, spaced_levels(3))
    for j, c in np.ndindex(2, 3):
        chosen = [(known if M[t, j, c] else guess)[0, 0, :, j, c] for t in range(12)]
        frames = torch.stack([D[:, t] @ chosen[t] for t in range(12)])
        assert_close(rows[0, 0, :, j, c], D @ frames)


def test_known_values_are_noised_to_current_timestep():
    model, known = make_tiny_gazemodiff(None), torch.full((1, 300, 5, 2, 3), 3.0)
    steps = model.denoise(0 * known, known, torch.ones(1, 1, 1), lambda y, t: y, [1500, 750, 0])
    halfway, last = steps  # at timestep 750 about half of the variance is signal
    assert (halfway.mean(), halfway.std()) == pytest.approx((3 * 0.703, 0.711), abs=0.02)
    assert_close(last, known)


# gated_affect.py ----------------------------------------------------------------------------------


def test_gate_matches_equations_1_to_4():
    model, past, affect = GatedAffectTransformer(), torch.rand(1, 30, 33, 2), torch.randn(1, 30, 8)
    tokens, gates = model.fuse_embeddings(past, affect)
    for t in range(30):
        p = model.embed_pose.weight @ past[0, t].flatten() + model.embed_pose.bias
        a = model.embed_affect.weight @ affect[0, t] + model.embed_affect.bias
        g = 1 / (1 + (-model.gate.weight @ torch.cat([p, a]) - model.gate.bias).exp())
        assert_close(gates[0, t], g)
        assert_close(tokens[0, t], (1 - g) * p + g * a)


def test_concat_appends_mean_affect_and_pose_ignores_affect():
    concat, past, affect = ConcatTransformer(), torch.rand(1, 30, 33, 2), torch.randn(1, 30, 8)
    inputs = torch.cat([past[0].flatten(1), affect[0].mean(dim=0).expand(30, 8)], dim=1)
    W = torch.cat([concat.embed_pose.weight, concat.embed_affect.weight], dim=1)
    assert_close(concat.tokens(past, affect)[0], inputs @ W.T + concat.embed_pose.bias)
    pose = PoseTransformer().eval()
    nn.init.normal_(pose.head.weight)  # it starts at zero
    assert_close(pose.forecast(past, affect), pose.forecast(past, -affect))


@pytest.mark.parametrize(
    ("kind", "millions"), [(GatedAffectTransformer, 0.53), (GazeMoDiff, 20), (HumanMAC, 14.5)]
)
def test_default_parameter_count_matches_paper(kind, millions):
    size = sum(weight.numel() for weight in kind().parameters())
    assert size == pytest.approx(1e6 * millions, rel=0.1)


# evaluate.py, on cases small enough to work out by hand -------------------------------------------


def test_joint_errors_match_manual_values():
    future = torch.tensor([[[3.0, 4], [0, 0]], [[6, 8], [0, 2]]])  # distances 5, 0, then 10, 2
    visible = torch.tensor([[[1.0, 0], [1, 0]]])
    scores = average_scores(
        evaluate.compute_joint_errors(future[None, None], torch.zeros(1, 2, 2, 2), visible)
    )
    expected = dict(mse=129 / 8, mpjpe=4.25, ade=4.25, fde=6, mpjpe_visible=7.5, windows=1)
    assert scores == pytest.approx(expected)


def test_ade_and_fde_select_best_sample_separately():
    futures = torch.tensor([[0.0, 4], [4, 1]]).view(1, 2, 2, 1, 1)  # two samples of two frames
    truth = torch.zeros(1, 2, 1, 1)
    scores = evaluate.compute_pose_errors(futures, truth)
    assert average_scores(scores) == dict(ade=2, fde=1, mean_ade=2.25, seam=2, windows=1)
    spread = evaluate.compute_diversity_metrics(
        futures, truth, scores["by_frame"]
    )  # they are 4, then 3 apart
    assert (spread["apd"].item(), spread["energy"].item()) == pytest.approx((5, 2.25 - 3.5 / 2))


def test_calibrated_samples_minimize_energy_and_cover_87_percent():
    def score_deviation(deviation):
        futures, truth = deviation * torch.randn(400, 50, 3, 2, 3), torch.randn(400, 3, 2, 3)
        errors = evaluate.compute_pose_errors(futures, truth)
        return average_scores(
            errors | evaluate.compute_diversity_metrics(futures, truth, errors["by_frame"])
        )

    narrow, right, wide = map(score_deviation, (0.5, 1, 2))
    assert narrow["energy"] > right["energy"] < wide["energy"]
    # Not 90%: 50 samples leave 51 equally likely ranks, and 0.9 * 49 of them lie inside.
    assert narrow["cover"] < right["cover"] == pytest.approx(0.9 * 49 / 51, abs=0.015)


def test_gait_metrics_match_manual_values():
    def make_motion(*speeds):  # a root and two feet, in metres a frame along x
        motion = torch.zeros(1, 4, 3, 3)
        motion[..., 0] = torch.arange(1, 5)[:, None] * torch.tensor(speeds)
        return motion

    batch = datasets.Batch(torch.zeros(1, 2, 3, 3), None, make_motion(0.1, 0, 0.2))
    scores = evaluate.compute_gait_metrics(
        make_motion(0.1, 0.05, 0.15)[:, None], batch, feet=[1, 2], fps=10
    )
    scores = average_scores(scores | {"ade": torch.zeros(1)})
    assert [scores[key] for key in ("speed", "slide", "true_slide")] == pytest.approx([0.5, 0.5, 0])


def test_baselines_have_zero_and_constant_velocity():
    past = torch.tensor([-1.0, 2, 3]).view(1, 3, 1, 1)  # 2 a frame, on average
    rows = evaluate.compute_baselines(datasets.Batch(past, None, torch.zeros(1, 2, 1, 1)))
    assert rows["repeat_last"].flatten().tolist() == [3, 3]
    assert rows["constant_velocity"].flatten().tolist() == [5, 7]


def test_lead_times_interpolate_between_frames():
    errors = evaluate.compute_lead_time_errors(0.01 * torch.arange(1.0, 13)[None], fps=30)
    expected = {f"mpjpe_{time}ms": 0.3 * time for time in (80, 160, 320, 400)}  # 0.3 m/s
    assert {key: value.item() for key, value in errors.items()} == pytest.approx(expected)


@pytest.mark.parametrize("metric", [evaluate.compute_pose_errors, evaluate.compute_joint_errors])
def test_futures_without_sample_axis_are_refused(metric):
    with pytest.raises(InputError, match=r"expected \(N, K, F, J, C\)"):
        metric(torch.zeros(4, 4, 2, 3), torch.zeros(4, 4, 2, 3))


def test_bone_stretch_matches_manual_value():
    past = torch.tensor([[0.0, 0, 0], [1, 0, 0], [1, 2, 0], [1, 2, 0]])  # bones of 1, 2 and 0
    future = torch.tensor([[0.0, 0, 0], [0, 1.1, 0], [0, 2.5, 0], [0, 3, 0]])  # +10%, -30%
    stretch = evaluate.compute_bone_stretch(
        future[None, None, None], past[None, None], (-1, 0, 1, 2)
    )
    assert stretch.item() == pytest.approx(20)


@pytest.mark.parametrize(("protocol", "mmade"), [("standard", (0.5 + 1) / 2), ("gazemotion", 0.5)])
def test_neighbours_come_from_whole_split(protocol, mmade):
    def make_clip(
        x, height, travel
    ):  # one joint: two observed frames, then one that has moved along x
        pose = np.array([[[x, 0, height]]] * 2 + [[[x + travel, 0, height]]] * 2)
        return datasets.Clip(pose, 30, protocol=protocol)

    # The third is too high to count. GazeMoDiff compares in the world, where the second is too far.
    clips = [make_clip(7, 1, travel=1), make_clip(50, 1.2, travel=-2), make_clip(7, 2, travel=9)]
    first = datasets.Windows(clips, datasets.Body.of(clips, None), observe=2, horizon=1).thinned(1)
    futures = torch.tensor([[8.5, 0, 1], [6, 0, 1.2]])  # 0.5 from the first, 1 from the second
    errors = evaluate.Neighbours(first).compute_errors(futures[:, None, None], first[:].past[0])
    assert errors.amin(dim=1).mean(dim=1).tolist() == pytest.approx([mmade, mmade])


# datasets.py --------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def windows():
    clips = simulate_walkers(subjects=7, seconds=6)
    return datasets.Windows(clips, datasets.Body.of(clips, "gaze"), observe=15, horizon=20)


def test_splits_have_disjoint_subjects(windows):
    splits = datasets.make_splits(windows.clips, observe=30, horizon=30, val_fraction=0.15)
    subjects = [{clip.subject for clip in clips} for clips in splits.clips.values()]
    assert [len(names) for names in subjects] == [5, 1, 1]
    assert not any(a & b for a, b in combinations(subjects, 2))


def test_windows_match_protocol_slices(windows):
    slices = [clip.pose[n : n + 35] for clip in windows.clips for n in range(0, len(clip) - 35, 15)]
    past, _, future = windows[:]
    assert np.array_equal(torch.cat([past, future], dim=1), slices)


def test_shuffled_cue_comes_from_another_clip(windows):
    shuffled = datasets.corrupt_cue(windows, "shuffled", seed=0)
    assert (
        shuffled.get_clip_index(shuffled.cue_starts) != shuffled.get_clip_index(shuffled.starts)
    ).all()


def test_shuffled_cue_excludes_window_future(windows):
    def shuffle_cue(clip):
        return datasets.corrupt_cue(datasets.Windows([clip], windows.body, 15, 20), "shuffled", 0)

    alone = shuffle_cue(windows.clips[0])
    assert ((alone.cue_starts - alone.starts).abs() >= 35).all()
    with pytest.raises(InputError, match="too short"):
        shuffle_cue(windows.clips[0][:90])


def test_turn_and_mirror_transforms_body_and_gaze_together(windows):
    def project_on_body_axes(past, gaze, future):
        left, right = (windows.body.names.index(f"{side}_hip") for side in ("left", "right"))
        leftward, travel = past[:, -1, left] - past[:, -1, right], future[:, -1, 0] - past[:, -1, 0]
        forward = torch.linalg.cross(leftward, torch.tensor([[0.0, 0, 1]]))
        pairs = (
            (travel, forward),
            (gaze[:, -1], forward),
            (travel, leftward),
            (gaze[:, -1], leftward),
        )
        return torch.stack([(a * b).sum(dim=-1) for a, b in pairs], dim=1)

    batch = windows[torch.full((400,), 5)]
    changed = turn_and_mirror(batch, windows.body)
    before, after = project_on_body_axes(*batch), project_on_body_axes(*changed)
    mirrored = (after[:, 3] * before[:, 3] < 0)[:, None]
    assert_close(after, before.where(~mirrored, before * torch.tensor([1, 1, -1, -1])))
    assert mirrored.float().mean() == pytest.approx(0.5, abs=0.08)
    turned = (changed.past[:, 0, 0, 0].abs() - batch.past[:, 0, 0, 0].abs()).abs() > 1e-4
    assert turned.float().mean() == pytest.approx(0.5, abs=0.08)


# train.py, evaluate.py and sample.py --------------------------------------------------------------


def test_train_evaluate_and_sample_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clips(simulate_talkers(subjects=3, seconds=3), tmp_path / "clips")
    run = train.main(["--model", "gat", "--data", "clips", "--steps", "5"])
    files = {path.name for path in (tmp_path / "runs" / "gat-30").iterdir()}
    assert files == {"checkpoint.pt", "metrics.json", "curves.png", "forecast.png"}

    evaluate.main([str(run), "--json", "scores.json", "--save", "all.npz"])
    scores, saved = json.loads((tmp_path / "scores.json").read_bytes()), np.load("all.npz")
    assert scores == json.loads((run / "metrics.json").read_bytes())
    distance = np.linalg.norm(saved["futures"][:, 0] - saved["truth"], axis=-1)
    assert distance.mean() == pytest.approx(scores["mpjpe"])

    clip = next((tmp_path / "clips").glob("*/*.npz"))
    sample.main([str(run), "--input", str(clip), "--start", "5", "--out", "next.npz"])
    past, affect = (np.load(clip)[key][5:35] for key in ("pose", "affect"))
    assert_close(np.load("next.npz")["futures"], sample.load(run).forecast(past, affect))
