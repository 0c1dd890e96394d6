"""Every model learns, and the flags reach it and combine."""

from contextlib import nullcontext

import pytest
import torch
from helpers import (
    make_flags,
    read_metrics,
    write_subjects,
)
from torch import nn

import sample
import train
from beyond import MODELS
from beyond.body_frame import NORMALIZED_DEVIATION, measure_principal_deviation
from beyond.optimizers import Optimizer
from sources.files import InputError
from sources.loading import read_clips, write_clips
from sources.talkers import simulate_talkers
from support.checkpoints import load_checkpoint
from support.devices import select_device
from support.forecasters import Sampling, is_stochastic

pytestmark = pytest.mark.usefixtures("in_empty_directory")


@pytest.fixture(scope="module")
def talkers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("talkers") / "clips"
    write_clips(simulate_talkers(subjects=7, seconds=12), directory)
    return directory


def create_untrained_run(data, **explicit_flags):
    settings = train.resolve_settings(explicit_flags | {"data": str(data)})
    clips = read_clips(data)
    settings = train.fill_window(settings, clips[0].protocol)
    splits = train.split_data(settings, clips)
    run = train.create_run(settings, splits)
    return run, run.build_windows(splits.clips["test"])


@pytest.mark.parametrize("model", MODELS)
def test_model_beats_zero_velocity_baseline(model, talkers, walkers, gaze_run):
    data, directory = walkers if is_stochastic(MODELS[model]) else talkers, gaze_run
    if model != "gazemodiff":
        extra = "--batch", 16, "--val-windows", 8, "--test-windows", 24
        directory = train.main(make_flags(data, *extra, model=model, steps=60))
    scores, history = read_metrics(directory), load_checkpoint(directory)["history"]
    assert scores["ade"] < 0.97 * scores["repeat_last"]["ade"]
    assert history[-1]["val_ade"] < history[0]["val_ade"]


@pytest.mark.parametrize("model", ["gat", "gazemodiff", "humanmac"])
def test_paper_recipe_equals_model_file(model, talkers, walkers):
    run, windows = create_untrained_run(
        talkers if model == "gat" else walkers,
        model=model,
        recipe="paper",
        normalize=False,
        precision="float32",
    )
    network, (past, cue, future) = run.model.network, windows[:2]
    with torch.device("meta"):
        published = MODELS[model](joints=run.body.joints)
    assert [w.shape for w in run.model.parameters()] == [w.shape for w in published.parameters()]
    assert run.model(past, cue, future).isfinite()

    for weight in network.parameters():  # or layers that start at zero would hide what is below
        nn.init.normal_(weight, std=0.02)
    torch.manual_seed(0)
    if model == "gat":
        alone = network.forecast(past, cue.where(cue.isfinite(), run.model.cue_mean))[:, None]
    else:
        alone = network.forecast(
            past, cue.where(cue.isfinite(), run.model.cue_mean), samples=2, steps=2
        )
    sampling = Sampling(samples=2, sample_steps=2)
    assert type(network) is MODELS[model]
    torch.testing.assert_close(run.predict_frames(past, cue, sampling), alone)


def test_untrained_noise_predictor_stays_in_data_range(walkers):
    plain = dict(loss="squared", polish=False, smooth=False, temperature=1)
    run, windows = create_untrained_run(walkers, model="gazemodiff", horizon=20, **plain)
    past, cue, future = windows[:8]
    heights = run.predict_frames(past, cue, Sampling(samples=4, sample_steps=10))[..., 2]
    assert (heights - future[:, None, ..., 2]).abs().mean() < 0.3  # metres


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("gat", "--observe 2 --horizon 1"),
        ("gazemodiff", "--observe 2 --horizon 1"),
        ("mlp", "--observe 2 --horizon 1 --polish"),
        ("gat", "--cue none --polish --no-relative"),
        ("gazemodiff", "--cue affect --dct-coefficients 5 --precision bfloat16"),
        ("gazemodiff", "--recipe paper --size small --sample-steps 2 --dct-coefficients 5"),
        ("concat", "--no-relative --loss squared --turn --cue random"),
        ("gazemodiff", "--no-relative --cue shuffled --val-fraction 0"),
        ("gazemodiff", "--no-smooth --starts 3 --cue none --turn"),
        ("humanmac", "--loss squared --no-relative --no-smooth --starts 3 --temperature 2"),
    ],
)
def test_flags_combine(data, model, extra):
    run = sample.load(train.main(make_flags(data, *extra.split(), model=model, steps=2)))
    past, cue, future = run.test_windows()[:1]
    known = future[0] if model in ("gazemodiff", "humanmac") else None
    futures = run.forecast(past[0], cue[0], samples=1, known=known)
    assert futures.shape == (1, run.settings.horizon, 3, 3)
    assert run.forecast(past[0], cue[0], samples=3, frames=19).shape[1] == 19


@pytest.mark.parametrize(("stream", "name"), [("gaze", "gaze"), ("head", "head direction")])
def test_gat_falls_back_to_direction_cue(stream, name, capsys):
    directions = torch.eye(3).repeat(30, 1).numpy()
    data = write_subjects("data", **{"affect": None, "gaze": None, stream: directions})
    directory = train.main(make_flags(data))
    assert (
        sample.load(directory).body.cue_key == stream
        and 0 < read_metrics(directory)["gate_mean"] < 1
    )
    assert f"gat ({name})" in capsys.readouterr().out


@pytest.mark.parametrize(("model", "works"), [("gat", "--cue none"), ("gazemodiff", "--cue none")])
def test_missing_cue_error_names_flag(model, works):
    with pytest.raises(InputError, match=works):
        train.main(make_flags(write_subjects("data", affect=None, gaze=None), model=model))


@pytest.mark.parametrize(
    ("explicit_flags", "rate"),
    [({"optimiser": "adam"}, 1e-3), ({"recipe": "paper"}, 1e-3), ({"lr": 0.5}, 0.5)],
)
def test_optimizer_gets_default_learning_rate(explicit_flags, rate):
    settings = train.resolve_settings({"model": "gat"} | explicit_flags)
    assert Optimizer(nn.Linear(2, 2), settings.optimiser, settings.lr, torch.float32).lr == rate


def test_every_weight_has_one_optimizer():
    model = nn.Sequential(nn.Linear(3, 40), nn.Linear(40, 40), nn.LayerNorm(40))
    parts = Optimizer(model, "muon", None, torch.float32).optimizers
    owned = [id(w) for part in parts for group in part.param_groups for w in group["params"]]
    assert len(parts) == 2 and sorted(owned) == sorted(map(id, model.parameters()))


def test_mps_is_not_default(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert (select_device(None).type, select_device("mps").type) == ("cpu", "mps")


@pytest.mark.parametrize(
    "flags",
    [{"model": name} for name in MODELS]
    + [{"model": name, "recipe": "paper", "size": "small"} for name in ("gat", "gazemodiff")]
    + [{"model": "humanmac", "starts": 2, "smooth": False}],
    ids=lambda flags: "-".join(map(str, flags.values())),
)
def test_model_runs_on_meta_device(flags, walkers, monkeypatch):
    """Like CUDA, the meta device refuses to mix its tensors with the CPU's."""
    run, windows = create_untrained_run(walkers, horizon=12, **flags)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    model, batch = run.model.to("meta").train(), [x.to("meta") for x in windows[:2]]
    model(*batch, training_progress=0.9).backward()
    assert any(weight.grad is not None for weight in model.parameters())
    sampling = Sampling(samples=2, sample_steps=run.settings.sample_steps and 2)
    assert model.eval().forecast(*batch[:2], sampling).shape[2:] == batch[2].shape[1:]
    model.cue_mean = torch.zeros(run.body.cue_dim)  # a planted CPU tensor must be caught
    with pytest.raises(RuntimeError, match="device"):
        model(*batch)


def test_normalize_bounds_principal_deviation(walkers):
    run, windows = create_untrained_run(walkers, model="gazemodiff", recipe="paper", size="small")
    past, _, future = windows[:]
    motion = run.model.create_frame(past).enter(torch.cat([past, future], dim=1))
    assert not motion[:, 14, 0, :2].any()
    deviation = measure_principal_deviation(motion - motion.mean(dim=0))
    assert deviation == pytest.approx(NORMALIZED_DEVIATION, rel=0.6)
