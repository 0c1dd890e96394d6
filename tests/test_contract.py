"""A user's model is trained as written, and a mistake in it is reported as what it is."""

import sys

import pytest
import torch
from helpers import assert_same_run, interrupt_training, make_flags, read_metrics
from torch import nn

import sample
import train
from beyond.residual_diffusion import ResidualDiffusion
from diffusion import GazeMoDiff
from gated_affect import GatedAffectTransformer
from sources.files import InputError

pytestmark = pytest.mark.usefixtures("in_empty_directory")


class Recurrent(nn.Module):
    """It has BatchNorm, an unused matrix, an attribute named `gate`, and a width of its own."""

    def __init__(self, horizon, joints, coordinates, cue_dim, width=32):
        super().__init__()
        self.gru = nn.GRU(joints * coordinates + cue_dim, width, batch_first=True)
        self.norm, self.gate = nn.BatchNorm1d(width), nn.Linear(40, 40)
        self.head, self.shape = (
            nn.Linear(width, horizon * joints * coordinates),
            (horizon, joints, coordinates),
        )

    def forecast(self, past, cue):
        assert cue.isfinite().all()
        hidden, _ = self.gru(torch.cat([past.flatten(2), cue], dim=-1))
        return self.head(self.norm(hidden[:, -1])).unflatten(1, self.shape)

    def loss(self, past, cue, future):
        return (self.forecast(past, cue) - future).abs().mean()


class Noisy(Recurrent):
    is_stochastic = True

    def forecast(self, past, cue, samples):
        mean = super().forecast(past, cue)[:, None]
        return mean + 0.01 * torch.randn(len(past), samples, *self.shape, device=past.device)

    def loss(self, past, cue, future, training_progress):
        assert 0 <= training_progress <= 1
        return (self.forecast(past, cue, 1)[:, 0] - future).abs().mean()


@pytest.fixture
def register(monkeypatch):
    return lambda model_class: monkeypatch.setitem(train.MODELS, "mine", model_class)


@pytest.mark.parametrize("model_class", [Recurrent, Noisy])
@pytest.mark.parametrize("extra", [(), ("--cue", "none", "--polish"), ("--recipe", "paper")])
def test_user_model_trains_resumes_and_loads(model_class, extra, data, register):
    register(model_class)
    argv = make_flags(data, *extra, "--val-fraction", 0, model="mine", steps=12)
    interrupt_training(argv, at_step=12)
    assert_same_run(train.main([*argv, "--resume"]), directory := train.main(argv))
    run = sample.load(directory)
    network = run.model.network
    assert type(network) is model_class and network.gru.hidden_size == 32
    assert network.norm.num_batches_tracked == 12 and "gate_mean" not in read_metrics(directory)
    past, cue, _ = run.test_windows()[:1]
    sample_count = 3 if model_class is Noisy else 1
    assert run.forecast(past[0], cue[0], samples=3, frames=20).shape == (sample_count, 20, 3, 3)


@pytest.mark.parametrize("base", [Recurrent, GatedAffectTransformer, GazeMoDiff])
def test_overridden_loss_is_never_bypassed(base, data, register, capsys):
    class Changed(base):
        def loss(self, past, cue, future):
            training_calls.append(self.training)
            return 2 * super().loss(past, cue, future)

    training_calls = []
    register(Changed)
    train.main(make_flags(data, model="mine", steps=3))
    assert sum(training_calls) == 3 and "Changed.loss" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"--loss=distance would replace Changed\.loss"):
        train.main(make_flags(data, "--loss", "distance", model="mine"))


@pytest.mark.parametrize(
    ("name", "base"), [("gat", GatedAffectTransformer), ("gazemodiff", GazeMoDiff)]
)
def test_paper_recipe_calls_model_file_methods(name, base, data, monkeypatch):
    calls = []
    for method in ("loss", "forecast"):
        code = getattr(base, method)
        calls.append(getattr(code, "__wrapped__", code).__code__)
    called = set()
    monkeypatch.setattr(train, "estimate_seconds", lambda *_: 0)
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        extra = ("--sample-steps", 2) * (name == "gazemodiff")
        train.main(make_flags(data, "--recipe", "paper", "--size", "small", *extra, model=name))
    finally:
        sys.setprofile(None)
    assert set(calls) <= called


def test_subclass_keeps_its_width_and_gets_default_recipe(data, register):
    class Narrow(GazeMoDiff):
        def __init__(self, width=32, **sizes):
            super().__init__(width=width, **sizes)

    register(Narrow)
    network = sample.load(train.main(make_flags(data, model="mine"))).model.network
    assert isinstance(network, Narrow) and isinstance(network, ResidualDiffusion)
    assert network.denoiser.head.in_features == 32 and len(network.denoiser.layers) == 2


@pytest.mark.parametrize(
    "extra", ["--size small", "--smooth", "--sample-steps 3", "--dct-coefficients 4"]
)
def test_unsupported_flag_is_refused(extra, data, register):
    register(Noisy)
    with pytest.raises(InputError, match=f"{extra.split()[0]}: --model mine has no such option"):
        train.main(make_flags(data, *extra.split(), model="mine"))


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        ({"loss": None}, InputError, r"no method loss\(past, cue, future\)"),
        (
            {"loss": lambda self, past, cue, future: future[:, 0, 0, 0]},
            InputError,
            "expected a scalar",
        ),
        (
            {"forecast": lambda self, past, cue: past},
            InputError,
            r"returned \(2, 8, 3, 3\), expected .* \(2, 16, 3, 3\)",
        ),
        (
            {"loss": lambda self, past, cue, future: self.head.bias.sum() * torch.nan},
            FloatingPointError,
            "first loss",
        ),
        ({"__init__": lambda self: self.typo}, AttributeError, "typo"),
    ],
)
def test_mistake_in_model_is_named(methods, error, message, data, register):
    register(type("Broken", (Recurrent,), methods))
    with pytest.raises(error, match=message):
        train.main(make_flags(data, model="mine"))


def test_constructor_error_on_loading_keeps_traceback(data, register):
    register(Recurrent)
    directory = train.main(make_flags(data, model="mine"))
    register(type("Broken", (Recurrent,), {"__init__": lambda self: self.typo}))
    with pytest.raises(AttributeError, match="typo"):
        sample.load(directory)
