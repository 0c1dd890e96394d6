import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import skip_pictures
from matplotlib.colors import to_rgb
from matplotlib.text import Text
from PIL import Image

import train
from datasets import Body, Windows
from experiments import figure_plots, figures
from experiments.figure_windows import (
    MEDIAN_GAIN_RULE,
    burst_then_gesture,
    left_ahead_right,
    select_median_gain,
)
from gat_fusion import GraphAttention
from sources.clip import Clip
from sources.files import InputError
from support.rendering import FORECAST, GAZE, INVALID, KNOWN, TRUTH, Panel
from support.runs import Run, load

H, F = 4, 8
NAMES = ("pelvis", "chest", "head", "left_foot", "right_foot")
CHANNELS = ("joy", "fear", "$rage$")
PERSON = np.array([[0, 0, 1], [0, 0, 1.4], [0, 0, 1.7], [0, 0.15, 0], [0, -0.15, 0]])
# All windows are alike: 10 cm a frame along x, while the left foot goes up and down.
TIME = np.arange(45)
WALK = PERSON + 0.1 * TIME[:, None, None] * [1, 0, 0]
WALK[:, 3, 2] += 0.1 - 0.1 * np.cos(2 * np.pi * TIME / 15)
TRAININGS = {  # each run's data and flags
    "gazemodiff": ("walks", "--model gazemodiff"),
    "humanmac": ("walks", "--model humanmac --recipe paper --size small --sample-steps 3"),
    "gat": ("image", "--model gat"),
    "head-cue": ("head-and-foot", "--model gat --cue head"),
    "no-cue": ("head-and-foot", "--model pose"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("figures"), np.random.default_rng(0)
    for index, subject in enumerate(["train/a", "test/b", "test/c"]):
        # Noise makes the other clips differ from the first test clip, or they would be duplicates.
        walk = WALK + index * np.array([1, 2, 0]) + rng.normal(0, 0.03 * (index != 1), WALK.shape)
        skeleton = {"parents": [-1, 0, 1, 0, 0], "joints": NAMES}
        bodies = {
            "walks": skeleton | {"pose": walk},
            "image": skeleton | {"pose": walk[..., ::2] / 8 + 0.1},
            "head-and-foot": {"pose": walk[:, 2:4], "joints": NAMES[2:4]},
        }
        cues = {"head": np.tile([0.6, 0.8, 0], (45, 1)), "affect": rng.random((45, 3))}
        for data, arrays in bodies.items():
            (directory := root / data / subject).mkdir(parents=True)
            np.savez(directory / "clip.npz", fps=30, affect_names=CHANNELS, **arrays, **cues)
    with skip_pictures():
        for name, (data, flags) in TRAININGS.items():
            flags += f" --observe {H} --horizon {F} --steps 3 --val-fraction 0 --batch 4"
            paths = ["--data", str(root / data), "--out", str(root / name)]
            train.main([*flags.split(), "--test-windows", "1", *paths])
    return {name: str(root / name) for name in TRAININGS}


@pytest.fixture
def draw(runs, tmp_path):
    """Run a command, and return its figure and all of its text."""

    def draw_figure(command, suffix=".png"):
        argv = [runs.get(word, word) for word in command.split()]
        figure = figures.main([*argv, "--out", str(tmp_path / f"figure{suffix}")]).figure
        return figure, [text.get_text() for text in figure.findobj(Text) if text.get_visible()]

    return draw_figure


def get_lines(container, color):
    """Return the finite points of each line of `color` that has any."""
    panels = container.findobj(Panel)
    lines = [line for panel in panels for line in panel.lines if str(line.get_color()) == color]
    points = [line.get_xydata()[np.isfinite(line.get_xydata()).all(-1)] for line in lines]
    return [xy for xy in points if len(xy)]


def patch_forecasts(monkeypatch, change):
    """Make every run forecast the truth, as `change(model, futures)` alters it."""

    def predict_frames(run, past, cue, sampling, known=None, frames=None):
        truth = torch.tensor(WALK[H : H + F] - WALK[0, 0]).float() + past[0, 0, 0]
        futures = truth.repeat(sampling.samples, 1, 1, 1)
        change(run.settings.model, futures)
        return futures[None]

    monkeypatch.setattr(Run, "predict_frames", predict_frames)


def test_samples_box_best_and_mark_stretched(draw, monkeypatch):
    best_samples = {"gazemodiff": 6, "humanmac": 1}

    def modify_futures(model, futures):
        offsets = 0.1 * (torch.arange(10) - best_samples[model]).abs() + 0.05
        futures[..., 0] += offsets[:, None, None]
        if model == "humanmac":
            futures[8, :, 2, 2] += 0.24  # one of four bones, by 80%

    patch_forecasts(monkeypatch, modify_futures)
    figure, texts = draw("samples gazemodiff humanmac --window 0")
    for panel, best, stretched in zip(figure.axes, best_samples.values(), ([], [8]), strict=True):
        labels = [label.get_text() for label in panel.get_xticklabels()][2:]
        positions, box = panel.get_xticks()[2:], panel.patches[0]
        assert labels[best] == f"{0.05 * 5**0.5:.2f}"
        assert box.get_x() + box.get_width() / 2 == pytest.approx(positions[best])
        assert [index for index, label in enumerate(labels) if "*" in label] == stretched
        red = [abs(positions - xy[:, 0].mean()).argmin() for xy in get_lines(panel, INVALID)]
        assert red == stretched
    assert [len(get_lines(panel, GAZE)) for panel in figure.axes] == [1, 0]
    assert "gazemodiff with head direction (gazemodiff)" in texts
    assert "humanmac with no cue (humanmac)" in texts


def test_paths_face_up_and_grow_in_animation(draw, tmp_path, monkeypatch):
    drift = 0.1 * torch.arange(1, F + 1)[:, None]
    patch_forecasts(monkeypatch, lambda model, futures: futures[..., 1].sub_(drift))
    figure, texts = draw("paths gazemodiff --window 1", ".gif")
    truth, tips = (get_lines(figure, color)[-1] for color in (TRUTH, FORECAST))
    (ray,) = get_lines(figure, GAZE)
    assert truth[-1] == pytest.approx([0, 0.8], abs=1e-4)
    assert tips == pytest.approx(np.tile([0.8, 0.8], (30, 1)), abs=1e-4)  # to the walker's right
    assert (ray[1] - ray[0]) / 0.9 == pytest.approx([-0.8, 0.6], abs=1e-4)
    assert "MPJPE 0.450   FDE 0.800" in texts
    with Image.open(tmp_path / "figure.gif") as gif:
        counts = []
        for frame in (H - 2, H + F - 1):
            gif.seek(frame)
            pixels = np.asarray(gif.convert("RGB"))[80:]  # below the legend
            counts.append((pixels == np.round(255 * np.array(to_rgb(TRUTH)))).all(-1).sum())
    assert counts[0] == 0 < counts[1]


def test_gaze_shows_both_joints_at_one_scale_with_its_rule(draw):
    figure, texts = draw("gaze head-cue no-cue", ".svg")
    with_cue, without_cue = figure.axes
    assert with_cue.viewLim.bounds == pytest.approx(without_cue.viewLim.bounds, rel=0.02)
    assert len(get_lines(with_cue, GAZE)) == 1 and not get_lines(without_cue, GAZE)
    assert len(get_lines(with_cue, FORECAST)[-1]) == 2
    assert "grid: 0.5 m" in texts and any(MEDIAN_GAIN_RULE in text for text in texts)
    _, texts = draw("gaze head-cue no-cue --window 0", ".pdf")
    assert not any(MEDIAN_GAIN_RULE in text for text in texts)


def test_affect_shows_each_cue_with_its_gate_and_errors(draw, runs):
    figure, texts = draw("affect gat --window 0")
    run = load(runs["gat"])
    windows = run.test_windows()
    past, cue, future = windows[:1]
    cues = [np.array(panel.images[0].get_array()).T for panel in figure.axes if panel.images]
    real, shuffled, random = cues
    assert real == pytest.approx(cue[0].numpy()) and random.min() < 0
    assert any(np.array_equal(shuffled, windows.clips[1].affect[t : t + H]) for t in TIME)
    for values, gate in zip(cues, get_lines(figure, GAZE), strict=True):
        inputs = past, torch.tensor(values)[None]
        assert gate[:, 1] == pytest.approx(run.gates(*inputs)[0].numpy(), abs=1e-5)
        futures = run.predict_frames(*inputs, figures.Sampling())
        error = (futures[0, 0] - future[0]).norm(dim=-1)
        assert f"MPJPE {error.mean():.3f}   FDE {error[-1].mean():.3f}" in texts
    assert set(CHANNELS) <= set(texts)
    assert len(figure.axes[3].get_yticks()) > 1 and "image units" in figure.axes[3].get_ylabel()


def test_affect_frames_differing_joint_outside_image(draw, monkeypatch):
    def predict_frames(run, past, cue, sampling, known=None, frames=None):
        futures = past[:, None, -1:].repeat(1, 1, F, 1, 1)
        futures[..., 4, 1] = 3
        return futures

    monkeypatch.setattr(Run, "predict_frames", predict_frames)
    figure, _ = draw("affect gat --window 0")
    panel = figure.axes[2]
    assert panel.get_ylim()[0] < -3
    assert {line.get_alpha() for line in panel.lines} == {None, 1, 0.3}  # 0.3: the observed pose


@pytest.mark.parametrize("name", ["gazemodiff", "humanmac"])
def test_denoising_goes_from_noise_to_runs_own_sample(draw, runs, name):
    figure, texts = draw(f"denoising {name} --sample-steps 2 --window 0")
    noise, _, _ = (panel.images[0].get_array() for panel in figure.axes if panel.images)
    assert noise.shape == (10, 15) and noise.std() > 0.8
    run = load(runs[name])
    past, cue, _ = run.test_windows()[:1]
    sample = run.forecast(past[0], cue[0], samples=1, sample_steps=2, polish=False)[0]
    assert "left_foot\nz (m)" in texts and "step 2" in texts
    (trace,) = get_lines(figure.axes[-2], FORECAST)
    assert trace[H:, 1] == pytest.approx(sample[:, 3, 2], abs=1e-4)


def test_attention_has_queries_in_rows_and_keys_in_columns(draw, monkeypatch):
    def attend_to_last_node(self, h):
        return torch.eye(h.shape[1])[-1].expand(len(h), 4, h.shape[1], -1)

    monkeypatch.setattr(GraphAttention, "compute_attention", attend_to_last_node)
    figure, _ = draw("attention gazemodiff")
    temporal, spatial = (panel for panel in figure.axes if panel.images)
    for panel, count in ((spatial, len(NAMES) + 1), (temporal, 10)):
        assert panel.images[0].get_array().tolist() == [[0] * (count - 1) + [1]] * count
    names = {label.get_position()[0]: label.get_text() for label in spatial.get_xticklabels()}
    assert names[0] == "pelvis" and names[5] == "head direction"


def test_dct_is_least_squares_fit_of_cosines(draw):
    figure, texts = draw("dct humanmac --window 0")
    height = WALK[: H + F, 3, 2]
    for count, panel in zip((1, 3, 10, H + F), figure.axes[2::3], strict=True):
        cosines = np.cos(np.pi * np.outer(np.arange(H + F) + 0.5, np.arange(count)) / (H + F))
        expected = cosines @ np.linalg.lstsq(cosines, height)[0]
        assert get_lines(panel, FORECAST)[0][:, 1] == pytest.approx(expected, abs=1e-4)
    assert {"L = 1", "L = 12 (all)", "MPJPE 0.000 m"} <= set(texts)


def test_completion_names_each_method_and_scores_free_joints(draw, monkeypatch):
    calls, truth = [], torch.tensor(WALK[H : H + F] + np.array([1, 2, 0])).float()

    def predict_frames(run, past, cue, sampling, known, frames):
        calls.append((sampling.exact, known, frames))
        futures = truth[torch.arange(frames).clamp(max=F - 1)] + torch.tensor([0, 0, 0.1])
        if known is not None:
            futures[np.isfinite(known)[..., 2], 2] -= 0.1 if sampling.exact else 0.07
        return futures.expand(1, sampling.samples, -1, -1, -1)

    monkeypatch.setattr(Run, "predict_frames", predict_frames)
    figure, texts = draw("completion humanmac gazemodiff --window 0")
    exact, (free, ending, goal, _, *_), frames = zip(*calls)
    assert exact == (False,) * 4 + (True,) * 4 and frames[:4] == (F, F, F, 240) and free is None
    assert np.isnan(ending[:4]).all() and ending[4:] == pytest.approx(truth[4:].numpy())
    assert np.isfinite(goal).sum() == 3 and goal[-1, 3] == pytest.approx(truth[-1, 3].numpy())
    eq_8, least_squares = figure.axes[:8], figure.axes[8:]
    assert eq_8[0].get_title("left").startswith("Masked completion (Eq. 8)\nhumanmac")
    assert least_squares[0].get_title("left").startswith("Least-squares inpainting (ours)\ngaze")
    assert sum("MPJPE 0.100" in text for text in texts) == 6
    assert sum("at known joints 0.030" in panel.get_xlabel() for panel in eq_8) == 2
    assert not any("known" in panel.get_xlabel() for panel in least_squares)
    assert [len(get_lines(panel, KNOWN)[-1]) for panel in eq_8[2:6]] == [5, 5, 1, 1]


@pytest.mark.parametrize("name, uses_eq_8", [("humanmac", True), ("gazemodiff", False)])
def test_completion_of_single_run_names_only_its_method(draw, monkeypatch, name, uses_eq_8):
    monkeypatch.setattr(figure_plots, "ROLLOUT_SECONDS", 0)
    figure, texts = draw(f"completion {name} --window 0")
    assert ("Eq. 8" in figure.axes[0].get_title("left")) == uses_eq_8
    errors = [float(x) for text in texts for x in re.findall(r"at known joints ([\d.]+)", text)]
    assert len(errors) == 2 * uses_eq_8 and all(errors)


def make_windows(poses, affects):
    """Return one window of 12 + 12 frames for each clip."""
    clips = [Clip(pose, 30, affect=affect, joints=NAMES) for pose, affect in zip(poses, affects)]
    return Windows(clips, Body.of(clips, "affect"), 12, 12, dense=True)


def test_affect_window_has_burst_then_gesture(capsys):
    rng = np.random.default_rng(0)
    poses, affects = np.tile(PERSON[:, 1:] / 2, (5, 24, 1, 1)), rng.normal(0, 0.1, (5, 24, 3))
    poses[[0, 2], 14:, 2] += 0.1
    poses[[3, 4], 14:, 2] += 0.2
    affects[[1, 2], 6:, 0] += 5  # 1 makes no gesture, 0 and 3 have no burst, and that of 4 is late
    affects[4, 11:, 0] += 5
    assert burst_then_gesture(make_windows(poses, affects)) == [2] and not capsys.readouterr().out
    burst_then_gesture(make_windows(poses[:2], affects[:2]))
    assert "no test window has a clear burst" in capsys.readouterr().out


def test_path_windows_turn_left_go_straight_and_turn_right():
    poses = np.tile(WALK[:24], (3, 1, 1, 1))
    poses[:, -1, :, 1] += np.array([-0.3, 0.3, 0])[:, None]  # along x, left is +y
    assert left_ahead_right(make_windows(poses, np.ones((3, 24, 1)))) == [1, 2, 0]


def test_gaze_window_has_median_gain_of_far_windows_with_cue():
    class OffsetRun:
        def __init__(self, errors):
            self.errors = torch.tensor(errors).view(-1, 1, 1, 1, 1)

        def predict_frames(self, past, cue, sampling):
            return windows[:].future[:, None] + self.errors

    speeds, affects = np.array([1, 1, 1, 2, 2, 2, 2, 3]), np.ones((8, 24, 1))
    speeds[6], affects[6:] = 3, np.nan  # the farthest windows lack the cue
    windows = make_windows(
        PERSON + speeds[:, None, None, None] * (WALK[:24, :1] - PERSON[0]), affects
    )
    windows.pose[: 3 * 24] *= torch.tensor([0.9, 0.8, 1.0]).repeat_interleave(24)[:, None, None]
    runs = [OffsetRun([0.0] * 8), OffsetRun([9.0, 9, 0, 5, 1, 3, 2, 2])]
    # Windows 2 to 5 remain, with gains of 0, 5, 1 and 3. Of the two medians, it takes the smaller.
    assert select_median_gain(runs, [windows, windows]) == [4]


def test_negative_up_axis_parses_between_positional_arguments():
    flags = figures.make_parser().parse_intermixed_args(["dct", "--up", "-y", "run"])
    assert (flags.up, flags.runs) == ("-y", ["run"])


def test_diagrams_need_no_run_and_name_existing_code(tmp_path):
    figures.main(["diagrams", "--out", str(tmp_path / "new")])
    assert {path.name for path in (tmp_path / "new").iterdir()} == set(figures.DIAGRAMS)
    for _, table, _ in figures.DIAGRAMS.values():
        for line in table.strip().splitlines():
            file, step, code = map(str.strip, line.split("|")[2:5])
            if file:
                source = Path(train.__file__).with_stem(file).read_text(encoding="utf-8")
                defined = re.findall(r"(?:def |class |self\.(?=\w+ = ))(\w+)", source)
                assert set(re.findall(r"\w+", code)) <= set(defined)
                assert all(f"Eq. {n}" in source for n in re.findall(r"Eq. (\d+)", step))


@pytest.mark.parametrize("name", ["samples", "denoising", "dct", "affect", "completion"])
def test_animation_moves_bodies_and_title_names_data(runs, monkeypatch, name):
    monkeypatch.setattr(Run, "describe_data", lambda run, data: "simulated people")
    monkeypatch.setattr(figure_plots, "ROLLOUT_SECONDS", 0)
    run = runs["gat" if name == "affect" else "gazemodiff"]
    page = figures.load_page(figures.make_parser().parse_args([name, run]), is_animated=True)
    getattr(figure_plots, f"draw_{name}")(page)
    assert page.figure.texts[0].get_text().endswith("simulated people")
    panel = page.figure.axes[{"samples": 0, "affect": 2, "completion": 3}.get(name, 1)]

    def get_points(frame):
        panel.set_frame(frame)
        return np.vstack([line.get_xydata() for line in panel.lines])

    last, earlier = (np.nansum(get_points(page.frame_count - n), axis=0) for n in (1, 4))
    assert abs(last - earlier).max() > 0.001


@pytest.mark.parametrize(
    "command, message",
    [
        ("samples gat", "a model that samples; for this gat run, try affect, dct"),
        ("samples", "samples takes 1 to 8 runs, not 0"),
        ("gaze head-cue", "gaze takes 2 to 3 runs, not 1"),
        ("gaze head-cue gazemodiff", "different test windows"),
        ("diagrams gat", "takes no run"),
        ("dct gat --out a.jpg", r"a\.jpg.*\.png"),
        ("affect gazemodiff", "--model gat; for this gazemodiff run, try samples, paths"),
        ("attention humanmac", "--model gazemodiff;"),
        ("denoising gazemodiff humanmac", "takes one run, not 2"),
        ("dct gat --window 6", "numbered 0 to 5"),
        ("dct gat --window 0 1", "--window takes one index"),
        ("attention gazemodiff --out a.gif", r"a\.gif.*\.png"),
    ],
)
def test_bad_command_is_refused_in_one_line(runs, command, message):
    with pytest.raises(InputError, match=message):
        figures.main([runs.get(word, word) for word in command.split()])
