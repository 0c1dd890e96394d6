"""The contract that every model meets, how flags choose a model's class, and the one wrapper.

Axes: B batch, K samples, H observed frames, F future frames, J joints, C coordinates, A cue width.
"""

import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from beyond import MODELS
from beyond.body_frame import (
    NORMALIZED_DEVIATION,
    BodyFrame,
    measure_cue_statistics,
    measure_principal_deviation,
)
from beyond.mlp import MultiHypothesisMLP
from beyond.postprocess import SPRING_FRAMES, postprocess_futures
from beyond.residual_affect import ResidualRecipe
from beyond.residual_diffusion import MIN_BFLOAT16_WIDTH, ResidualDiffusion, build_parts
from datasets import PAPER_CUES, Body
from diffusion import LEVELS, GazeMoDiff
from gated_affect import GatedAffectTransformer
from sources.clip import PROTOCOLS
from sources.files import InputError
from support.cli import MAX_SEED, Flags, flag, format_flag
from support.devices import FastDropout, select_dtype

# Our classes, each with the name of its recipes and sizes in train.py.
FAMILIES = {GatedAffectTransformer: "affect", GazeMoDiff: "diffusion", MultiHypothesisMLP: "mlp"}
DEFAULT_TEMPERATURE = 1.5  # where there is no validation split to choose one on
MIN_UNCONDITIONAL_STEPS = 6  # as Eq. 8 steers a little at each step
SAMPLE_CHUNK_SIZE = 256  # more samples at once would no longer fit the processor's cache


class Model(Protocol):
    """The contract: an nn.Module with these two methods, listed in train.MODELS.

    Its constructor declares those that it needs of observe, horizon, joints, coordinates, cue_dim,
    joint_features, body and the flags of train.py. All inputs are finite. The rest is optional:

    - `is_stochastic = True`: `forecast` then takes `samples`, and returns (B, K, F, J, C).
    - `loss` may take `training_progress`, from 0 to 1.
    - `forecast` may take `known`, `steps` and the other fields of `Sampling`.
    - `fit_normalization(past, cue, future)` is called once, on training windows.
    - `compute_gates(past, cue)` returns a gate (B, H) to report.
    - `get_sampling_metadata()` returns a phrase that says how the samples were made.
    """

    def loss(self, past: Tensor, cue: Tensor, future: Tensor) -> Tensor:
        """(B, H, J, C), (B, H, A), (B, F, J, C) -> a scalar."""

    def forecast(self, past: Tensor, cue: Tensor) -> Tensor:
        """(B, H, J, C), (B, H, A) -> (B, F, J, C)."""


@dataclass(frozen=True)
class Sampling:
    """The sampling flags of sample.py and evaluate.py. None stands for the run's own value."""

    samples: int = flag(50, "futures to sample (default 50, as in published tables)", (1, 10_000))
    sample_steps: int | None = flag(None, "denoising steps", (1, LEVELS))
    temperature: float | None = flag(None, "the initial noise's standard deviation", (0, 10))
    eta: float = flag(0.0, "0 is DDIM; 1 with every timestep is DDPM", (0, 1))
    unconditioned: float = flag(0.0, "the fraction of samples that are unconditional", (0, 1))
    polish: bool | None = flag(None, "post-processing, as in train.py")
    starts: bool | None = flag(None, "use the run's learned initial noise, if it has --samples")
    exact: bool = flag(True, "inpaint known values by least squares, and not by Eq. 8 alone")
    seed: int = flag(0, "the seed of the noise", (0, MAX_SEED))


# From a name and flags to a network ---------------------------------------------------------------


def get_model_class(name: str) -> Any:
    if name not in MODELS:
        raise InputError(
            f'the model {name!r} is not registered: set train.MODELS["{name}"] = YourClass first, '
            "or add it to MODELS in beyond/__init__.py"
        )
    for method in ("loss", "forecast"):
        if not callable(getattr(MODELS[name], method, None)):
            signature = "past, cue, future" if method == "loss" else "past, cue"
            raise InputError(f"--model {name}: its class has no method {method}({signature})")
    return MODELS[name]


def is_stochastic(model_class: Any) -> bool:
    return getattr(model_class, "is_stochastic", False)


def get_family(model_class: type) -> str | None:
    """None for a class that is not derived from one of ours."""
    return next((name for base, name in FAMILIES.items() if issubclass(model_class, base)), None)


@cache
def get_parameter_names(model_class: Any, method: str = "__init__") -> frozenset[str]:
    """The parameters of a method, and of the overridden methods that its **kwargs reach."""
    names: set[str] = set()
    for base in model_class.__mro__:
        if base not in nn.Module.__mro__ and method in vars(base):
            arguments = inspect.getargs(inspect.unwrap(vars(base)[method]).__code__)
            names.update(arguments.args)
            if not arguments.varkw:
                break
    return frozenset(names)


def call_method(network: Any, method: str, *inputs: Tensor, **options: Any) -> Any:
    """Call a method of the contract, with those of the `options` that it declares."""
    names = get_parameter_names(network.__class__, method)
    options = {key: options[key] for key in names & options.keys()}
    return getattr(network, method)(*inputs, **options)


def find_overrides(model_class: Any) -> list[str]:
    """The methods of a user's class that our options would bypass."""
    if issubclass(model_class, ResidualDiffusion):
        return []
    base = GatedAffectTransformer
    methods = ["loss"]
    if issubclass(model_class, GazeMoDiff):
        base = GazeMoDiff  # type: ignore[assignment]
        methods += ["forecast", "condition", "guess_clean", "fit_normalization"]
        methods += ["__init__"] * ("basis_matrix" not in get_parameter_names(model_class))
    return [name for name in methods if getattr(model_class, name) is not getattr(base, name)]


def supports_residual_diffusion(model_class: type) -> bool:
    return issubclass(model_class, GazeMoDiff) and not find_overrides(model_class)


def build_network(options: Flags, body: Body) -> Any:
    """With none of our options on, this is the registered class itself."""
    model_class = get_model_class(options["model"])
    options = dict(options, body=body, joints=body.joints, coordinates=body.coordinates)
    options.update(cue_dim=body.cue_dim, dropout_class=FastDropout)
    options["joint_features"] = body.coordinates * (3 if options["relative"] else 1)
    is_changed = any(options.get(key) for key in ("relative", "smooth", "starts", "inpaints"))
    if supports_residual_diffusion(model_class) and (is_changed or options["loss"] == "distance"):
        if model_class is GazeMoDiff:
            model_class = ResidualDiffusion
        elif not issubclass(model_class, ResidualDiffusion):  # ours on top of HumanMAC or a user's
            bases = ResidualDiffusion, model_class
            model_class = type(f"Residual{model_class.__name__}", bases, {})
    if issubclass(model_class, ResidualDiffusion):
        flags = inspect.getargs(build_parts.__code__).args
        options |= build_parts(**{key: options[key] for key in flags if key in options})
    names = get_parameter_names(model_class) & options.keys() - {"size"}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element tensors")  # with --cue none
        return model_class(**{key: options[key] for key in names})


# The wrapper --------------------------------------------------------------------------------------


class Forecaster(nn.Module):
    """The same for every model: the body frame before `network`, and post-processing after it."""

    def __init__(self, options: Flags, body: Body) -> None:
        """`options` are the run's settings and its network's sizes."""
        super().__init__()
        self.options = options
        self.body = body
        self.network = build_network(options, body)
        self.is_stochastic = is_stochastic(self.network)
        relative = options["relative"]
        self.residual = None
        if not self.is_stochastic and (relative or options["loss"] == "distance"):
            has_features = "joint_features" in get_parameter_names(self.network.__class__)
            self.residual = ResidualRecipe(
                body.joints, body.coordinates, relative, options["loss"], has_features
            )
        has_scale = relative and (self.residual or isinstance(self.network, ResidualDiffusion))
        self.normalizes = options["normalize"] and not has_scale
        self.standardizes_cue = relative or self.normalizes or body.cue_key not in PAPER_CUES
        self.scale = nn.Buffer(torch.ones(()))
        self.cue_mean = nn.Buffer(torch.zeros(body.cue_dim))
        self.cue_deviation = nn.Buffer(torch.ones(body.cue_dim))

    def create_frame(self, past: Tensor) -> BodyFrame:
        relative = self.options["relative"]
        return BodyFrame(past, self.body, relative or self.normalizes, relative, self.scale)

    def transform_inputs(self, past: Tensor, cue: Tensor) -> tuple[BodyFrame, Tensor, Tensor]:
        """Return the body frame, and the past and the cue in it. A missing cue becomes its mean."""
        frame = self.create_frame(past)
        cue = frame.enter_cue(cue)
        cue = cue.where(cue.isfinite(), self.cue_mean)
        if self.standardizes_cue:
            cue = (cue - self.cue_mean) / self.cue_deviation
        return frame, frame.enter(past), cue

    def enable_autocast(self, device: torch.device) -> torch.autocast:
        """A small network's forecast is quick anyway, and in float32 all CPUs agree on it."""
        min_width = MIN_BFLOAT16_WIDTH if self.training else 256
        is_paper_class = isinstance(self.network, (GazeMoDiff, GatedAffectTransformer))
        is_wide = is_paper_class and self.options.get("width", 0) >= min_width
        dtype = select_dtype(device, self.options["precision"], is_wide)
        return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)

    def forward(
        self, past: Tensor, cue: Tensor, future: Tensor, training_progress: float = 0
    ) -> Tensor:
        """Compute the loss. It is `forward` because torchrun hooks into that method."""
        frame, past, cue = self.transform_inputs(past, cue)
        inputs = past, cue, frame.enter(future)
        with self.enable_autocast(past.device):
            if self.residual:
                return self.residual.loss(self.network, *inputs)
            return call_method(self.network, "loss", *inputs, training_progress=training_progress)

    @torch.no_grad()
    def forecast(
        self, past: Tensor, cue: Tensor, sampling: Sampling, known: Tensor | None = None
    ) -> Tensor:
        """Return (B, K, F, J, C) in world coordinates. `known` (B, F, J, C) is NaN where free."""
        frame, local_past, cue = self.transform_inputs(past, cue)
        local_known = exact_known = None
        if known is not None and not known.isnan().all():
            local_known = frame.enter(known.nan_to_num()).where(known.isfinite(), torch.nan)
            exact_known = known if sampling.exact else None
        inputs = (local_past, cue)
        groups = []
        for options in self.plan_calls(sampling, local_known):
            with self.enable_autocast(past.device):
                if self.residual:
                    futures = self.residual.forecast(self.network, *inputs)
                else:
                    futures = call_method(self.network, "forecast", *inputs, **options).float()
            futures = frame.restore_world(futures if self.is_stochastic else futures[:, None])
            if self.options["polish"] if sampling.polish is None else sampling.polish:
                spring_frames = options.get("spring_frames", SPRING_FRAMES)
                futures = postprocess_futures(past, futures, self.body, exact_known, spring_frames)
            groups.append(futures)
        futures = torch.cat(groups, dim=1)
        if self.is_stochastic and PROTOCOLS[self.body.protocol].rooted:
            futures[:, :, :, 0] = 0
        if exact_known is not None:
            futures = exact_known[:, None].where(exact_known.isfinite()[:, None], futures)
        return futures

    def plan_calls(self, sampling: Sampling, known: Any = None) -> Iterator[Flags]:
        """Yield the options of each call of the network's `forecast`, with the run's defaults."""
        if not self.is_stochastic:  # it ignores the sampling flags, so that a table can mix models
            yield {}
            return
        names = get_parameter_names(self.network.__class__, "forecast")
        requested = {}
        for key in ("sample_steps", "temperature", "eta", "unconditioned"):
            if getattr(sampling, key) != getattr(Sampling, key):
                requested[key] = getattr(sampling, key)
                if key.removeprefix("sample_") not in names:
                    raise InputError(f"{format_flag(key)}: the run's model has no such option")
        is_plain = known is None and not requested
        can_use_starts = is_plain and self.options["starts"] == sampling.samples
        if sampling.starts and not can_use_starts:
            raise InputError("--starts needs a run that learned --samples of them, and no options")
        uses_starts = can_use_starts and sampling.starts is not False
        is_chunked = isinstance(self.network, GazeMoDiff) and not uses_starts
        chunk_size = SAMPLE_CHUNK_SIZE if is_chunked else sampling.samples
        steps = sampling.sample_steps or self.options.get("sample_steps")
        temperature = self.options.get("temperature", DEFAULT_TEMPERATURE)
        unconditional_count = round(sampling.unconditioned * sampling.samples)
        counts = sampling.samples - unconditional_count, unconditional_count
        for unconditioned, count in zip((False, True), counts):
            options = dict(vars(sampling), starts=uses_starts, known=known)
            if unconditioned:
                steps = steps and max(steps, MIN_UNCONDITIONAL_STEPS)
                temperature = self.options.get("unconditional_temperature", temperature)
            elif "spring_frames" in self.options:
                options["spring_frames"] = self.options["spring_frames"]
            if known is not None:  # wide noise is there to guess the goal, which is then given
                temperature = min(temperature, 1)
            options["temperature"] = requested.get("temperature", temperature)
            if steps:
                options["steps"] = steps
            for first in range(0, count, chunk_size):
                samples = min(chunk_size, count - first)
                yield dict(options, samples=samples, unconditioned=unconditioned)

    def describe_sampling(self, sampling: Sampling) -> Flags:
        """What metrics.json says of how the futures were sampled."""
        if not self.is_stochastic:
            return {}
        options = next(self.plan_calls(replace(sampling, unconditioned=0)))
        text = "at random"
        if hasattr(self.network, "get_sampling_metadata"):
            text = call_method(self.network, "get_sampling_metadata", **options)
        elif options["starts"]:
            text = "from learned initial noise, not at random"
        elif "temperature" in get_parameter_names(self.network.__class__, "forecast"):
            text += f", at temperature {options['temperature']:.3g}"
            if self.options["starts"] not in (0, sampling.samples):
                text += f"; its learned initial noise needs --samples {self.options['starts']}"
        return {"samples": sampling.samples, "sampled": text}

    @torch.no_grad()
    def compute_gates(self, past: Tensor, cue: Tensor) -> Tensor | None:
        if not (self.body.cue_dim and hasattr(self.network, "compute_gates")):
            return None
        _, past, cue = self.transform_inputs(past, cue)
        inputs = self.residual.encode_past(past) if self.residual else past
        return call_method(self.network, "compute_gates", inputs, cue)

    @torch.no_grad()
    def fit_normalization(self, past: Tensor, cue: Tensor, future: Tensor) -> None:
        """Measure the scales on training windows, and check the contract on two of them."""
        if self.normalizes:
            motion = self.create_frame(past).enter(torch.cat([past, future], dim=1))
            deviation = measure_principal_deviation(motion - motion.mean(dim=0))
            self.scale.fill_(NORMALIZED_DEVIATION / (deviation + 1e-6))
        if self.body.cue_dim:
            statistics = measure_cue_statistics(self.create_frame(past).enter_cue(cue), self.body)
            self.cue_mean[:], self.cue_deviation[:] = statistics
        frame, past, cue = self.transform_inputs(past, cue)
        future = frame.enter(future)
        if self.residual:
            self.residual.fit_normalization(past, future)
            future = self.residual.encode_change(future, past)
            past = self.residual.encode_past(past)
        if hasattr(self.network, "fit_normalization"):
            call_method(self.network, "fit_normalization", past, cue, future)
        self.check_contract(past[:2], cue[:2], future[:2])

    def check_contract(self, past: Tensor, cue: Tensor, future: Tensor) -> None:
        shape = (len(past), *[3] * self.is_stochastic, *future.shape[1:])
        axes = "(B, K, F, J, C)" if self.is_stochastic else "(B, F, J, C)"
        futures = call_method(self.network, "forecast", past, cue, samples=3, steps=1)
        self.check_output("forecast", futures, shape, axes)
        loss = call_method(self.network, "loss", past, cue, future, training_progress=0)
        self.check_output("loss", loss, (), "a scalar")

    def check_output(self, method: str, output: Any, shape: tuple[int, ...], axes: str) -> None:
        actual = tuple(output.shape) if torch.is_tensor(output) else type(output).__name__
        if actual != shape:
            name = f"{type(self.network).__name__}.{method}"
            raise InputError(f"{name} returned {actual}, expected {axes} = {shape}")
