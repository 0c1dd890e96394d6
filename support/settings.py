"""Which flags a model accepts, and which a run takes over by --resume or by --init."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from beyond import MODELS_WITHOUT_CUE
from sources.clip import ReadOptions
from sources.files import InputError
from sources.loading import is_simulator
from support.checkpoints import Checkpoint
from support.cli import Flags, format_flag
from support.forecasters import (
    FAMILIES,
    find_overrides,
    get_family,
    get_parameter_names,
    is_stochastic,
    supports_residual_diffusion,
)

DIFFUSION_FLAGS = {"smooth", "contact", "starts", "blur"}  # options of ResidualDiffusion
# These shape the weights, so --init cannot change them.
ARCHITECTURE_FLAGS = (
    *("model", "observe", "horizon", "size", "loss", "relative", "smooth", "starts"),
    *("normalize", "dct_coefficients"),
)
# These belong to one training, so --init does not take them over.
TRAINING_FLAGS = {
    *("data", "init", "steps", "batch", "lr", "seed", "precision", "val_fraction", "fold", "folds"),
    *("val_windows", "test_windows", *vars(ReadOptions())),
}
ADAPTATION_STEPS = 300  # a few minutes of one person are soon memorised


def find_unsupported_flags(model_class: type) -> set[str]:
    """The flags that are meant for some model, but that this one would ignore."""
    model_flags = {"size", "loss", "sample_steps", "temperature", *DIFFUSION_FLAGS}
    unsupported = model_flags.union(*map(get_parameter_names, FAMILIES))
    unsupported -= get_parameter_names(model_class) - {"size"} | {"observe", "horizon"}
    if get_family(model_class):
        unsupported.discard("size")
    if not find_overrides(model_class):
        unsupported.discard("loss")
    if supports_residual_diffusion(model_class):
        unsupported -= DIFFUSION_FLAGS
    sampling = get_parameter_names(model_class, "forecast")
    if "steps" in sampling:
        unsupported.discard("sample_steps")
    return unsupported - (sampling & {"temperature"})


def adapt_recipe(recipe: Flags, model_class: type, flags: Flags) -> Flags:
    """Return those values of a recipe that suit this model and the `flags` that were given."""
    unsupported = find_unsupported_flags(model_class)
    recipe = {key: value for key, value in recipe.items() if key not in unsupported}
    recipe["data"] = "simulated-walkers" if is_stochastic(model_class) else "simulated-talkers"
    if get_family(model_class) != "diffusion":
        recipe["sample_steps"] = None  # the default of the model's own `forecast` stands
    else:
        recipe["normalize"] = True
        if "loss" in unsupported:  # it predicts the noise, which takes more steps than x0 does
            recipe["sample_steps"] = max(recipe.get("sample_steps", 0), 20)
    if issubclass(model_class, MODELS_WITHOUT_CUE):
        recipe["cue"] = "none"
    if flags.get("optimiser") not in (None, recipe.get("optimiser")):
        recipe["lr"] = None  # a rate suits only the optimiser that it was chosen for
    if flags.get("loss") == "squared":
        recipe["contact"] = False
    return recipe


def check_flags(model_class: type, explicit_flags: Flags, values: Flags) -> None:
    """Refuse a flag that would do nothing, or that would bypass a method of the user's."""
    model = f"--model {values['model']}"
    family = get_family(model_class)
    for key in sorted(find_unsupported_flags(model_class) & explicit_flags.keys()):
        if values[key] is False or values[key] == "squared":  # that is off already
            continue
        if key == "loss" or (key in DIFFUSION_FLAGS and family == "diffusion"):
            method = f"{model_class.__name__}.{find_overrides(model_class)[0]}"
            raise InputError(f"{format_flag(key, values[key])} would replace {method}")
        raise InputError(f"{format_flag(key)}: {model} has no such option")
    if family == "mlp" and "paper" in (explicit_flags.get("recipe"), explicit_flags.get("size")):
        raise InputError("mlp is in neither paper, so it has no paper recipe or size")
    if issubclass(model_class, MODELS_WITHOUT_CUE) and values["cue"] != "none":
        raise InputError(f"--cue {values['cue']}: {model} takes no cue")
    if explicit_flags.get("contact") and values.get("loss") != "distance":
        raise InputError("--contact is a part of --loss distance, so it needs that")
    if explicit_flags.get("fold", -1) >= explicit_flags.get("folds", 0):
        raise InputError(f"--fold {values['fold']} counts from 0, and needs more --folds than that")


def select_sizes(model_class: type, sizes: Flags) -> Flags:
    """A recipe's network sizes, less those for which a user's subclass has a default of its own."""
    for base in model_class.__mro__:
        if base in FAMILIES:
            return dict(sizes)
        if "__init__" in vars(base) and issubclass(base, tuple(FAMILIES)):
            parameters = inspect.signature(base.__init__).parameters.values()  # type: ignore[misc]
            defaults = {p.name for p in parameters if p.default is not p.empty}
            sizes = {key: value for key, value in sizes.items() if key not in defaults}
    return {}


def resolve_paths(flags: Flags) -> Flags:
    """Make the paths absolute, so that the run can be used from any directory."""
    keys = [key for key in ("data", "init") if flags.get(key) and not is_simulator(flags[key])]
    return flags | {key: str(Path(flags[key]).resolve()) for key in keys}


def get_stored_settings(checkpoint: Checkpoint, settings_class: Any) -> Flags:
    """A flag that was added after the run was trained has its default."""
    stored = checkpoint["settings"]
    return resolve_paths({f.name: stored.get(f.name, f.default) for f in fields(settings_class)})


def matches_command(
    explicit_flags: Flags, settings: Any, fill_window: Callable[..., Any], checkpoint: Checkpoint
) -> bool:
    """Whether all flags agree that were given then or now. A recipe may have changed since."""
    stored = get_stored_settings(checkpoint, type(settings))
    expected = vars(fill_window(settings, checkpoint["body"]["protocol"]))
    keys = {"model", "data", *explicit_flags, *checkpoint["typed"]} & expected.keys()
    return all(stored[key] == expected[key] for key in keys)


def get_resumed_settings(
    checkpoint: Checkpoint, explicit_flags: Flags, settings_class: Any
) -> Flags:
    stored = get_stored_settings(checkpoint, settings_class)
    has_moved = not is_simulator(stored["data"]) and not Path(stored["data"]).exists()
    for key, value in explicit_flags.items():
        if (key == "data" and has_moved) or (stored[key] is None and hasattr(ReadOptions, key)):
            stored[key] = value  # the run's record of its data checks that the poses are the same
        if stored[key] != value:
            started = f"was started with {format_flag(key)} {stored[key]}"
            raise InputError(f"this run {started}, so it cannot be resumed with {value}")
    return stored


def get_inherited_flags(parent_settings: Flags, explicit_flags: Flags) -> Flags:
    """The flags that a run takes over from the one that --init names."""
    if "data" not in explicit_flags:
        raise InputError("--init needs --data: the recordings to adapt to")
    for key in ARCHITECTURE_FLAGS:
        value = parent_settings.get(key)
        if explicit_flags.get(key, value) != value:
            raise InputError(f"--init: that run has {format_flag(key)} {value}; it cannot change")
    cue = parent_settings["cue"]
    new_cue = explicit_flags.get("cue", cue)
    if (new_cue == "none") != (cue == "none"):
        raise InputError(f"--init: that run has --cue {cue}, so it cannot take {new_cue}")
    inherited = {key: value for key, value in parent_settings.items() if key not in TRAINING_FLAGS}
    return inherited | {"steps": ADAPTATION_STEPS}
