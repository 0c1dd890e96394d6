"""Stored runs keep working: those of every released format, and those of edited code."""

import importlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    get_scored_pasts,
    interrupt_training,
    make_argv,
    make_flags,
    read_metrics,
)
from torch import nn

import evaluate
import sample
import train
from gated_affect import GatedAffectTransformer
from sources.files import InputError
from support.checkpoints import load_checkpoint
from support.cli import flag

STORED = Path(__file__).with_name("stored_runs")
PINS = {
    (version, key): values
    for version in (1, 2)
    for key, values in np.load(STORED / f"format{version}/forecasts.npz").items()
}
# Format 1's forecasts, under the names that format 2's have.
PINS[1, "gazemodiff-unfinished/unconditioned"] = PINS.pop(
    (1, "gazemodiff-unfinished-unconditioned")
)
PINS[1, "gazemodiff-unfinished/resumed"] = PINS.pop((1, "gazemodiff-resumed"))
FINISHED_RUNS = sorted(
    (int(path.parts[-3][-1]), path.parent.name) for path in STORED.glob("*/*/metrics.json")
)


@pytest.fixture(autouse=True)
def stored_clips(in_empty_directory):
    for name in ("walkers", "talkers"):
        shutil.copytree(STORED / "format1" / name, name)


def copy_run(version, name, directory="run"):
    return shutil.copytree(STORED / f"format{version}" / name, Path(directory))


def assert_matches_pin(directory, version, key):
    run, variant, expected = (
        sample.load(directory, "cpu"),
        key.partition("/")[2],
        PINS[version, key],
    )
    past, cue, future = (x[0].numpy() for x in run.test_windows()[:1])
    known = np.full_like(future, np.nan)
    known[-2:] = future[-2:]
    options = {
        "known": {"known": known},
        "masked": {"known": known, "exact": False},
        "unconditioned": {"unconditioned": 0.5, "eta": 0.5},
        "rollout": {"frames": 30},
    }.get(variant, {})
    futures = run.forecast(past, cue, samples=len(expected), seed=1, **options)
    # Training amplifies the rounding differences between processors.
    np.testing.assert_allclose(futures, expected, atol=5e-3 if variant == "resumed" else 1e-4)


@pytest.mark.parametrize(("version", "key"), PINS)
def test_forecast_matches_pin(version, key):
    directory = copy_run(version, key.partition("/")[0])
    if key.endswith("resumed"):
        before = load_checkpoint(directory)
        train.main(
            [
                "--resume",
                "--out",
                "run",
                "--device",
                "cpu",
                "--precision",
                before["settings"]["precision"],
            ]
        )
        after = load_checkpoint(directory)
        assert after["history"][:2] == before["history"] and after["history"][-1]["step"] == 20
        assert after["split"] == before["split"] and after["format"] == 3
    assert_matches_pin(directory, version, key)


@pytest.mark.parametrize(("version", "name"), FINISHED_RUNS)
def test_scores_match_stored_metrics(version, name):
    stored = read_metrics(copy_run(version, name))
    evaluate.main(
        make_argv(
            "run", "--test-windows", stored["windows"], "--json", "metrics.json", "--device", "cpu"
        )
    )
    current = read_metrics(".")
    for old, new in ((stored["repeat_last"], current["repeat_last"]), (stored, current)):
        old = {key: value for key, value in old.items() if isinstance(value, float)}
        assert {key: new[key] for key in old} == pytest.approx(old, rel=1e-3, abs=1e-5)


def test_recorded_split_survives_renaming():
    pasts = get_scored_pasts(copy_run(1, "gat"))
    Path("talkers/talker01").rename("talkers/renamed")  # by name, the split would now be another
    assert get_scored_pasts("run") == pasts
    assert get_scored_pasts("run", "--data", Path("talkers").rename("moved")) == pasts


@pytest.mark.parametrize("version", [1, 2])
def test_optimizer_states_match_weight_names(version):
    weights, _, states = load_checkpoint(copy_run(version, "gazemodiff-unfinished"))["state"]
    assert states.keys() == dict(sample.load("run").model.named_parameters()).keys()
    for name, state in states.items():
        assert state.get("momentum", state.get("exp_avg")).shape == weights[name].shape


def test_resume_finds_run_after_recipe_changed():
    stored = torch.load(STORED / "format1/gat/checkpoint.pt", weights_only=True)
    stored["settings"] |= {"steps": 700, "batch": 64}  # what the recipe then gave
    Path("runs/old").mkdir(parents=True)
    torch.save(stored, "runs/old/checkpoint.pt")
    argv = "--model gat --data talkers --observe 10 --horizon 4 --resume"
    assert interrupt_training(argv.split(), at_step=21).endswith(str(Path("runs/old")))


# A student's edit ---------------------------------------------------------------------------------


class EditedTransformer(GatedAffectTransformer):
    """gated_affect.py, with one more argument."""

    def __init__(self, per_channel: bool = False, **sizes):
        super().__init__(**sizes)
        if per_channel:
            self.gate = nn.Linear(self.gate.in_features, self.embed_pose.out_features)


def test_runs_survive_new_flag_and_constructor_argument(data, gat_run, monkeypatch):
    @dataclass(frozen=True)
    class Settings(train.Settings):
        per_channel: bool = flag(False, "a gate for each feature")

    interrupt_training(argv := make_flags(data, steps=21), at_step=21)
    monkeypatch.setitem(train.MODELS, "gat", EditedTransformer)
    monkeypatch.setattr(train, "Settings", Settings)
    assert_matches_pin(copy_run(1, "gat"), 1, "gat")
    assert train.main([*argv, "--resume", "--no-per-channel"]) == Path("runs/gat-16")
    assert load_checkpoint("runs/gat-16")["history"] == load_checkpoint(gat_run)["history"]
    gate = sample.load(train.main(make_flags(data, "--per-channel"))).model.network.gate
    assert gate.in_features == 2 * gate.out_features


def test_scoring_reports_edited_code(data, monkeypatch, capsys):
    source = "import gated_affect\nclass Mine(gated_affect.PoseTransformer):\n"
    source += "    def tokens(self, past, cue):\n        return 1 * super().tokens(past, cue)\n"
    Path("edited_model.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(train.MODELS, "mine", importlib.import_module("edited_model").Mine)
    directory = train.main(make_flags(data, model="mine"))
    Path("edited_model.py").write_text(f"# A comment changes nothing.\n{source}")
    assert not sample.load(directory).find_changed_code()
    Path("edited_model.py").write_text(source.replace("1 *", "2.5 *"))
    evaluate.main([str(directory)])
    assert "edited_model.py changed after training" in capsys.readouterr().out
    monkeypatch.delitem(train.MODELS, "mine")
    with pytest.raises(InputError, match=r'not registered: set train.MODELS\["mine"\]'):
        sample.load(directory)
