"""The three tables on tiny runs: their numbers, the reuse of runs, and what they refuse."""

import csv
import shutil

import numpy as np
import pytest
import torch
from motions import read_clip
from PIL import Image

import evaluate
import train
from diffusion import GazeMoDiff
from experiments import claims, report, tables
from experiments.claims import Contrast, Row
from sources.clip import Clip, write_clip
from sources.files import InputError
from sources.splits import make_splits
from sources.talkers import simulate_talkers
from sources.walkers import simulate_walkers
from support import runs
from support.forecasters import Sampling

SUBJECTS = ["=1+1", "b", "c", "d", "e"]
SPEEDS = [0.001, 0.002, 0.003, 0.004, 0.005]  # of those test subjects, along x in each frame


def write_data(directory):
    """Rigid bodies that move along x, with four cues. Subject "e" has two test windows."""
    rng = np.random.default_rng(0)
    training_subjects = [("train", "t", 0.002), ("train", "u", 0.004)]
    for split, subject, speed in training_subjects + [
        ("test", *person) for person in zip(SUBJECTS, SPEEDS)
    ]:
        frames = 50 if subject == "e" else 35
        pose = rng.random((3, 3)) + speed * np.arange(frames)[:, None, None] * [1, 0, 0]
        head = np.tile([1.0, 0, 0], (frames, 1))
        cues = dict(head=head, gaze=np.roll(head, 1, axis=1), affect=rng.random((frames, 2)))
        clip = Clip(pose, 30, parents=(-1, 0, 1), extras={"pulse": rng.random(frames)}, **cues)
        write_clip(clip, directory / split / subject / "take.npz")
    return directory


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def run_table(data, out, flags="", table="affect"):
    tiny = f"--seeds 1 --horizons 3 --steps 2 --batch 4 --val-fraction 0 --jobs 1 {flags}"
    tables.main([table, "--data", str(data), "--out", str(out), "--device=cpu", *tiny.split()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    run_table(write_data(root / "data"), root / "out", "--seeds 2")
    return root


@pytest.fixture
def out(root, tmp_path, monkeypatch):
    """A copy of the finished table. Figures are no longer saved."""
    monkeypatch.setattr(tables.rendering, "save_figure", lambda *_: None)
    return shutil.copytree(root / "out", tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "run_name", "test_cue"),
    [
        ("gat, shuffled affect", "gat-shuffled-affect", None),
        ("gat, affect, random at test time", "gat-affect", "random"),
    ],
)
def test_both_protocols_score_as_evaluate_does(root, method, run_name, test_cue):
    rows = [row for row in read_csv(root / "out/affect.csv") if row["method"] == method]
    assert [row["seed"] for row in rows] == ["0", "1"]
    for row in rows:
        run = runs.load(root / f"out/affect-runs/{run_name}-3-seed{row['seed']}", "cpu")
        assert run.settings.batch == 4
        metrics = evaluate.evaluate(run, run.test_windows(test_cue), Sampling())
        for key in ("mpjpe", "fde", "gate_mean", "windows"):
            assert float(row[key]) == pytest.approx(metrics[key])
    assert np.array(Image.open(root / "out/affect.png").convert("L")).std() > 10


def test_cells_and_gains_weight_subjects_equally_as_evaluate_does(root, capsys):
    rows = read_csv(root / "out/affect-subjects.csv")

    def get_errors(method):
        return np.array([float(row["mpjpe"]) for row in rows if row["method"] == method])

    assert [row["subject"] for row in rows[:5]] == ["'=1+1", *SUBJECTS[1:]]
    assert [row["windows"] for row in rows[:5]] == ["1", "1", "1", "1", "2"]
    assert get_errors("zero velocity")[:5] == pytest.approx(2 * np.array(SPEEDS), rel=1e-3)
    verdict, _ = read_csv(root / "out/affect-verdicts.csv")
    gain = 100 * (1 - get_errors("gat, affect").mean() / get_errors("pose, no cue").mean())
    assert (verdict["control"], float(verdict["gain"])) == ("pose, no cue", pytest.approx(gain))
    text = (root / "out/affect.md").read_text(encoding="utf-8")
    assert "| zero velocity" in text and "| 0.0060 " in text  # 0.0067 if windows were weighted
    assert [line.count("**") for line in text.splitlines() if "constant" in line] == [4, 2]

    names = ["pose-none-3-seed1", "gat-affect-3-seed0", "pose-none-3-seed0", "gat-affect-3-seed1"]
    evaluate.main([str(root / "out/affect-runs" / name) for name in names])
    interval = f"interval {float(verdict['low']):+.1f}% to {float(verdict['high']):+.1f}%"
    assert interval in " ".join(capsys.readouterr().out.split())


def test_interrupted_table_resumes_to_the_same_table(root, out, monkeypatch, capsys):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    shutil.rmtree(out / "affect-runs/gat-affect-3-seed1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="same command"):
        patch.setattr(train.Optimizer, "update_ema", raise_interrupt)
        run_table(root / "data", out, "--seeds 2")
    assert runs.load(out / "affect-runs/gat-affect-3-seed1", "cpu").unfinished
    run_table(root / "data", out, "--seeds 2")
    printed = capsys.readouterr().out
    assert printed.count("10 runs, of which 1 are left") == printed.count("expected time") == 2
    assert read_csv(out / "affect.csv") == read_csv(root / "out/affect.csv")


def test_missing_interval_is_announced_and_runs_are_reused(root, out, monkeypatch, capsys):
    monkeypatch.delattr(train.Optimizer, "update_ema")
    run_table(root / "data", out)
    assert "No verdict will be possible" in capsys.readouterr().out.split("left to do")[0]
    run_table(root / "data", out, "--test-windows 3 --verdict-only")
    assert {row["windows"] for row in read_csv(out / "affect.csv")} == {"3"}
    assert "(fewer than 5 test subjects) | cannot tell" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 3", "trained with --steps 2, but this table needs 3"),
        ("--recipe paper", "trained with --recipe default"),  # whose runs have other names
        ("--folds 2", "trained with --folds None"),
        ("--no-augment --horizons 2", "trained with --augment True"),
        ("--horizons 3 90", "no window of 120 frames"),
        ("--cue shuffled", r"has no shuffled \(the cues there are affect, gaze, head, pulse\)"),
        ("--model mlp", "sets that for itself"),
        ("--fold 0", "sets that for itself"),
        ("--figure table.jpg", "ends in .png or .pdf or .svg"),
    ],
)
def test_conflicting_flags_are_refused_before_training(root, out, monkeypatch, flags, message):
    monkeypatch.delattr(train, "fit")
    with pytest.raises(InputError, match=message):
        run_table(root / "data", out, flags)


def test_run_of_edited_or_unknown_code_is_refused(root, out, monkeypatch):
    monkeypatch.delattr(train, "fit")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="by other code"):
        patch.setattr(runs, "hash_code", lambda _: {"gated_affect.py": "edited"})
        run_table(root / "data", out)
    path = out / "affect-runs/pose-none-3-seed0/checkpoint.pt"
    torch.save(torch.load(path) | {"code": {}}, path)
    with pytest.raises(InputError, match="by other code"):
        run_table(root / "data", out)


@pytest.mark.parametrize("name", ["affect.md", "affect.png", "affect-subjects.csv"])
def test_user_files_are_not_overwritten(root, out, monkeypatch, name):
    monkeypatch.delattr(train, "fit")
    (out / name).write_text("my notes")
    with pytest.raises(InputError, match="not an output of this kind"):
        run_table(root / "data", out, "--seeds 3")
    assert (out / name).read_text() == "my notes"


def test_changed_data_are_refused_and_moved_data_are_not(out, tmp_path):
    data, out = write_data(tmp_path / "data"), tmp_path / "own"
    run_table(data, out, "--verdict-only")
    clip = read_clip(data / "train/t/take.npz")
    for name, key in (("take", "pose"), ("take", "affect"), ("more", "pose")):
        edited = clip.replace_streams({key: getattr(clip, key)[::-1] * 0.9})
        write_clip(edited, data / f"train/t/{name}.npz")
        with pytest.raises(InputError, match="was trained on other data"):
            run_table(data, out)
        write_clip(clip, data / "train/t/take.npz")
    (data / "train/t/more.npz").unlink()
    expected = [row["ade"] for row in read_csv(out / "affect.csv")]
    run_table(data.rename(tmp_path / "moved"), out, "--verdict-only")
    assert [row["ade"] for row in read_csv(out / "affect.csv")] == expected
    shutil.rmtree(out / "affect-runs")
    with pytest.raises(InputError, match="its runs are gone"):
        run_table(tmp_path / "moved", out)


def test_folds_test_each_subject_once_in_workers(root, out):
    run_table(root / "data", out, "--model mlp --folds 2 --plant --jobs 2", "gaze")
    rows = read_csv(out / "gaze-subjects.csv")
    cues = ("gaze", "no cue", "shuffled gaze", "head", "planted gaze")
    for method in [*(f"mlp, {cue}" for cue in cues), "zero velocity", "constant velocity"]:
        subjects = [row["subject"][-1] for row in rows if row["method"] == method]
        assert sorted(subjects) == [*"1bcdetu"]
    assert {(row["fold"], row["seed"]) for row in rows} == {("0", "0"), ("1", "1")}
    verdicts = read_csv(out / "gaze-verdicts.csv")
    assert {row["metric"] for row in verdicts} == {"energy"}
    assert ("mlp, gaze", "mlp, head") in [(row["method"], row["control"]) for row in verdicts]
    with pytest.raises(InputError, match="cue was planted"):
        evaluate.main([str(out / "gaze-runs/mlp-planted-gaze-3-seed0-fold0")])


def test_custom_cue_and_vector_figure(root, tmp_path):
    run_table(root / "data", tmp_path, f"--model gat --cue pulse --figure {tmp_path}/a.svg", "gaze")
    run = runs.load(tmp_path / "gaze-runs/gat-shuffled-pulse-3-seed0", "cpu")
    assert (run.body.cue_key, run.settings.cue) == ("pulse", "shuffled:pulse")
    assert run.settings.observe == 15
    assert "<svg" in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("simulate", "key"), [(simulate_walkers, "gaze"), (simulate_talkers, "affect")]
)
def test_planted_cue_predicts_the_future(simulate, key):
    splits = make_splits(simulate(subjects=3, seconds=8), 15, 30, 0)
    before, after = splits.clips["train"][0], tables.plant_cue(splits, key).clips["train"][0]
    assert np.array_equal(before.pose, after.pose)
    moves = (after.pose[20:] - after.pose[:-20]).reshape(len(after) - 20, -1)
    cue = np.column_stack([getattr(after, key)[:-20], np.ones(len(moves))])
    residual = moves - cue @ np.linalg.lstsq(cue, moves)[0]
    assert np.square(residual).sum() < 0.5 * np.square(moves - moves.mean(axis=0)).sum()


def make_results(**errors):
    """Two trainings and five subjects, who all have the row's error."""
    return {
        Row(name, "" if " " in name else "none", 1): {
            (seed, None): {x: {"ade": error} for x in SUBJECTS} for seed in range(2)
        }
        for name, error in errors.items()
    }


@pytest.mark.parametrize(
    ("controls", "threshold", "claim_verdict", "cue_verdict"),
    [
        ((2, 3), 0, "holds", "helps"),
        ((2, 0.5), 0, "does not hold", "cannot tell"),
        ((0.97, 0.5), 0, "does not hold", "hurts"),
        ((2, 1), 0, "cannot tell", "cannot tell"),
        ((0.97, 2), claims.SMALL_COST, "holds", "helps"),
    ],
)
def test_verdict_combines_contrasts(controls, threshold, claim_verdict, cue_verdict):
    results = make_results(method=1, first=controls[0], second=controls[1])
    method, *rows = results
    selected = {"claim": [Contrast(method, row, "ade", None, threshold) for row in rows]}
    assert report.judge_claims(results, selected, True)[0]["verdict"] == claim_verdict
    assert report.judge_claims(results, selected, False)[0]["verdict"] == cue_verdict


def test_warning_names_models_that_do_not_beat_zero_velocity():
    results = make_results(good=1, weak=3, **{"zero velocity": 2})
    assert report.format_baseline_warning(results).endswith(": weak, no cue at 1 frames.")


def test_unmasked_model_ignores_the_known_frames():
    sizes = dict(observe=4, horizon=4, joints=2, dct_coefficients=4, width=16, layers=1)
    past, gaze = torch.randn(1, 4, 2, 3), torch.randn(1, 4, 3)

    def sample_futures(model_class, past):  # an untrained denoiser ignores its condition
        torch.manual_seed(0)
        return model_class(**sizes, graph_width=4).eval().forecast(past, gaze, 2, 2)

    for model_class, is_masked in ((GazeMoDiff, True), (claims.UnmaskedGazeMoDiff, False)):
        first, second = (sample_futures(model_class, x) for x in (past, past + 1))
        assert first.equal(second) != is_masked


def test_claims_share_runs_of_the_papers_classes(tmp_path, monkeypatch):
    for flags in claims.FLAGS.values():
        monkeypatch.delitem(flags, "folds")
    rng = np.random.default_rng(0)
    for index in range(4):
        pose = rng.random((3, 3)) + 0.01 * rng.normal(size=(200, 3, 3)).cumsum(axis=0)
        gaze = np.tile([1.0, 0, 0], (200, 1))
        clip = Clip(pose, 30, gaze=gaze, affect=rng.random((200, 2)))
        write_clip(clip, tmp_path / f"data/person{index}/take.npz")
    flags = "--steps 1 --batch 2 --test-windows 1 --jobs 1 --device cpu"
    tables.main(["claims", f"--data={tmp_path}/data", f"--out={tmp_path}", *flags.split()])
    verdicts = read_csv(tmp_path / "claims-verdicts.csv")
    assert len({row["claim"] for row in verdicts}) == 11  # the gate's claim has two protocols
    assert float(verdicts[0]["published"]) == pytest.approx(100 * (1 - 0.0730 / 0.0910), abs=0.05)
    assert len([*(tmp_path / "claims-runs").iterdir()]) == 8 + 5
    network = runs.load(tmp_path / "claims-runs/gazemodiff-gaze-60-L5-seed0").model.network
    assert (type(network), len(network.basis)) == (GazeMoDiff, 5)
    rows = [row for row in read_csv(tmp_path / "claims.csv") if row["horizon"] == "60"]
    errors = {row["method"]: row["ade"] for row in rows}
    assert errors["gazemodiff, gaze"] != errors["gazemodiff, gaze, no mask"]


def test_unshufflable_split_is_refused_before_training(tmp_path):
    from helpers import write_subjects

    data = write_subjects(tmp_path / "data", frames=60)
    flags = "--model gat --observe 8 --horizon 16 --steps 1 --seeds 1 --jobs 1"
    with pytest.raises(InputError, match="too short to shuffle"):
        tables.main(["gaze", "--data", str(data), "--out", str(tmp_path / "out"), *flags.split()])
    assert not (tmp_path / "out").exists()
