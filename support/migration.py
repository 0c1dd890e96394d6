"""Convert a checkpoint of format 1 or 2 to the current format, with the same forecasts.

The record of its data is converted by sources/records.py, when the data are first loaded.
"""

import math
import re
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from beyond.optimizers import is_muon_matrix
from sources.clip import PROTOCOLS
from support.checkpoints import Checkpoint
from support.cli import Flags

type Weights = dict[str, Tensor]

# What the code did before each of these flags existed.
IMPLICIT_SETTINGS = dict(turn=False, smooth=False, contact=False, starts=0, blur=0, normalize=False)
RENAMED_KEYS = {
    **{"across": "hip_pair", "stream": "cue_key", "cue_width": "cue_dim"},  # of the body
    **{"rows": "dct_coefficients", "draws": "timesteps_per_window"},  # of the configuration
    **{"blind_temperature": "unconditional_temperature", "seam_frames": "spring_frames"},
}
# Patterns in the names of format 2's weights, and their replacements.
RENAMED_WEIGHTS = {
    r"\.widen\.": ".input_layer.",
    r"\.narrow\.": ".output_layer.",
    "embed_rows": "embed_coefficients",
    "embed_level": "embed_timestep",
    r"^network\.low$": "network.clamp_min",
    r"^network\.high$": "network.clamp_max",
    r"^changes\.mean_affect": "cue_mean",
    r"^changes\.affect_scale": "cue_deviation",
    r"^changes\.": "residual.",
    r"^fade\.": "network.reference.",
    r"^rows\.": "network.scaled_basis.",
    r"^starts\.noise": "network.learned_noise.vectors",
}
# Format 1 did not record which flags were given. These values came from its recipes.
FORMAT_1_RECIPE_VALUES = {
    "steps": (None, 700, 1000, 2000),
    "batch": (32, 64),
    "lr": (None, 7e-3),
    "polish": (None,),
    "sample_steps": (1, 3, 100),
    "val_windows": (16, 128, 1000),
    "test_windows": (4, 256, 2000),
}


def migrate_checkpoint(old: Checkpoint) -> Checkpoint:
    if old["format"] == 1:
        old = migrate_format_1(old)
    settings = IMPLICIT_SETTINGS | old["settings"] | {"polish": bool(old["settings"]["polish"])}
    config = {RENAMED_KEYS.get(key, key): value for key, value in old["config"].items()}
    body = {RENAMED_KEYS.get(key, key): value for key, value in old["body"].items()}
    body["fps"] = PROTOCOLS[body["protocol"]].fps
    # Format 2 kept a resumed format-1 run's values in its configuration, and not in its settings.
    for key in config.keys() & {"temperature", "blur"}:
        if settings[key] is not None:
            settings[key] = config[key]
    latest, average, optimizer = old["state"]
    migrate = partial(migrate_weights, settings=settings, body=body)
    state = [migrate(latest), migrate(average), rename_weights(optimizer)]
    old = dict(old, settings=settings, config=config, body=body, code={})
    return dict(old, weights=migrate(old["weights"]), state=state)


def rename_weights(values: Checkpoint) -> Checkpoint:
    for pattern, replacement in RENAMED_WEIGHTS.items():
        values = {re.sub(pattern, replacement, name): value for name, value in values.items()}
    return values


def migrate_weights(old: Weights, settings: Flags, body: Flags) -> Weights:
    """Rename format 2's weights, and add the new buffers with the values that change nothing."""
    one = torch.ones(())
    weights = {"scale": one, "cue_mean": 0 * one, "cue_deviation": one} | rename_weights(old)
    for name in ("cue_mean", "cue_deviation"):
        weights[name] = weights[name].expand(body["cue_dim"])
    is_changed = settings["relative"] or settings["smooth"] or settings["starts"]
    is_ours = is_changed or settings["loss"] == "distance"
    scale = weights.pop("network.scaled_basis.scale", None)
    if scale is None:  # the affect family
        if is_ours and not settings["relative"]:
            weights |= {"residual.pose_scale": one, "residual.motion_scale": one}
            weights["residual.mean_pose"] = torch.zeros(body["joints"], body["coordinates"])
    elif is_ours:
        weights["network.scaled_basis.scale"] = scale.expand_as(weights["network.clamp_min"])
        weights["network.scaled_basis.matrix"] = weights["network.basis"]
        weights["network.body_size"] = body["size"] * one
    return weights


# Format 1 to format 2 -----------------------------------------------------------------------------


def migrate_format_1(old: Checkpoint) -> Checkpoint:
    settings = old["settings"]
    config = dict(old["config"])
    explicit = [key for key in settings if settings[key] not in FORMAT_1_RECIPE_VALUES.get(key, ())]
    settings = settings | {"temperature": 1.0}
    if "minutes" in config:  # a diffusion model
        settings["blur"], config["seam_frames"] = 0.5, 6
        if settings["polish"]:  # that widened the noise for few steps and for few minutes of data
            steps = settings["sample_steps"]
            settings["temperature"] += 0.5 / steps + min(4.5 / config["minutes"], 1.5)
            config["blind_temperature"] = 1 + 0.5 / max(steps, 6)
    latest, average, *optimizers = old["state"]
    window = config["observe"] + config["horizon"]
    window_count = sum(length - window + 1 for *_, length in old["split"]["train"])
    steps = settings["steps"] or 10 * math.ceil(window_count / settings["batch"])
    rename = partial(rename_format_1, relative=config["relative"])
    state = [rename(latest), rename(average), name_optimizer_states(latest, optimizers)]
    old = dict(old, settings=settings, config=config, typed=explicit, steps=steps)
    return dict(old, weights=rename(old["weights"]), state=state)


def list_parameters(weights: Weights) -> list[str]:
    return [name for name in weights if "." in name or name == "position"]


def rename_format_1(old: Weights, relative: bool) -> Weights:
    """Format 1 kept the normalisation in the network."""
    weights = {f"network.{name}": old[name] for name in list_parameters(old)}
    prefix = "changes"
    buffers = "mean_pose pose_scale motion_scale mean_affect affect_scale"
    if "basis" in old:
        prefix, buffers = "fade", "mean_pose past_scale past_basis"
        weights["network.basis"] = old["basis"]
        weights["rows.scale"] = old["rows_scale"]
        weights["network.low"], weights["network.high"] = old["rows_range"]
    return weights | {f"{prefix}.{name}": old[name] for name in buffers.split() if relative}


def name_optimizer_states(weights: Weights, optimizers: list[Checkpoint]) -> dict[str, Weights]:
    """Format 1 numbered the weights in order, and its Muon stacked those of each shape."""
    adam, *muon = (optimizer["state"] for optimizer in optimizers)
    adam_names: list[str] = []
    muon_groups: dict[torch.Size, list[str]] = defaultdict(list)
    for name in list_parameters(weights):
        is_matrix = muon and is_muon_matrix(weights[name])
        (muon_groups[weights[name].shape] if is_matrix else adam_names).append(f"network.{name}")
    states = {name: adam.get(index, {}) for index, name in enumerate(adam_names)}
    first = 0
    for names in muon_groups.values():
        for index, name in enumerate(names):
            states[name] = {key: value[index] for key, value in muon[0].get(first, {}).items()}
        first += len(names)
    return states
