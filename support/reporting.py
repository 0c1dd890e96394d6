"""From each window's scores to tables, and to a verdict on the difference between two methods."""

import csv
import io
import json
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor

from beyond import MODELS
from datasets import Windows
from sources.files import open_output
from sources.splits import Splits
from support.cli import Flags, format_flag
from support.forecasters import find_overrides, get_family
from support.runs import Run
from support.settings import find_unsupported_flags

type Scores = dict[str, Tensor]  # one value for each window; "name/" holds the divisor of "name"
type Metrics = dict[str, Any]  # means over windows, as in metrics.json
type Subjects = dict[str, Metrics]  # for each subject, average_scores and "by_frame"
type Errors = Sequence[dict[str, float]]  # for each training, the mean error of each test subject

LINE_WIDTH = 100
# These are no departure from a paper. --normalize is reported only where it has an effect.
UNREPORTED_FLAGS = (
    "data", "recipe", "observe", "horizon", "seed", "val_windows", "test_windows", "normalize"
)  # fmt: skip
BASELINES = {"repeat_last": "zero velocity", "constant_velocity": "constant velocity"}
LEAD_TIMES = (80, 160, 320, 400, 560, 1000)  # in milliseconds, as the deterministic literature has
# The metrics of each printed block: their keys in metrics.json, their headings and their decimals.
ACCURACY_COLUMNS = {
    "mse": ("MSE", 6),
    "mpjpe": ("MPJPE", 4),
    "mpjpe_visible": ("visible MPJPE", 4),
    **{key: (key.upper(), 4) for key in ("ade", "fde", "mmade", "mmfde", "apd")},
    "gate_mean": ("mean gate", 4),
}
SAMPLE_COLUMNS = {
    "energy": ("energy", 4),
    "mean_ade": ("mean ADE", 4),
    "cover": ("coverage", 2),
    "speed": ("speed", 2),
    "slide": ("skating", 2),
    "sunk": ("penetration", 2),
    "seam": ("first frame", 3),
    "stretch": ("stretch", 1),
}
LEAD_TIME_COLUMNS = {f"mpjpe_{time}ms": (f"{time} ms", 1) for time in LEAD_TIMES}
METRIC_KEYS = (*ACCURACY_COLUMNS, *SAMPLE_COLUMNS, *LEAD_TIME_COLUMNS, "end_speed", "true_slide")


def average_scores(scores: Scores) -> Metrics:
    means = {key: values.double().mean().item() for key, values in scores.items()}
    results = {}
    for key in METRIC_KEYS:
        if key in means and (divisor := means.get(f"{key}/", 1)):
            results[key] = means[key] / divisor
    return results | {"windows": len(scores["ade"])}


def average_by_subject(scores: Scores, windows: Windows) -> Subjects:
    clip_indices = windows.get_clip_index(windows.starts).tolist()
    names = np.take([clip.subject for clip in windows.clips], clip_indices)  # of each window
    subjects = {}
    for name in sorted(set(names.tolist())):
        subset = {key: values[names == name] for key, values in scores.items()}
        subjects[name] = average_scores(subset) | {"by_frame": subset["by_frame"].mean(0).tolist()}
    return subjects


# Tables -------------------------------------------------------------------------------------------


def wrap_line(line: str) -> str:
    return textwrap.fill(line, LINE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def format_block(rows: dict[str, list[Metrics]], columns: dict[str, tuple[str, int]]) -> list[str]:
    """A row is the mean of its runs. If it has several, their standard deviation is below it."""
    keys = [key for key in columns if any(key in runs[0] for runs in rows.values())]
    headings, decimals = zip(*(columns[key] for key in keys))

    def format_cells(values: ndarray) -> list[str]:
        return [f"{value:.{count}f}".replace("nan", "-") for value, count in zip(values, decimals)]

    table = [["", *headings]]
    for name, runs in rows.items():
        values = np.array([[run.get(key, np.nan) for key in keys] for run in runs])
        table.append([name, *format_cells(values.mean(0))])
        if len(runs) > 1:
            table.append([f"  ± over {len(runs)} seeds", *format_cells(values.std(0, ddof=1))])
    name_width, *widths = (max(map(len, column)) + 2 for column in zip(*table))
    name_width = min(name_width, LINE_WIDTH - sum(widths))
    lines = []
    for name, *cells in table:
        if len(name) > name_width:  # a long name gets a line to itself
            lines.append(wrap_line(name))
            name = ""
        lines.append(name.ljust(name_width) + "".join(map(str.rjust, cells, widths)))
    return lines


def format_table(title: str, groups: dict[str, list[Metrics]], coordinates: int) -> str:
    """`groups` holds, under each row's name, the content of metrics.json for each of its seeds."""
    first = next(iter(groups.values()))[0]
    rows = groups | {name: [first[key]] for key, name in BASELINES.items()}
    is_stochastic = "energy" in first
    definition = "is the best sample's whole-pose error" if is_stochastic else "equals MPJPE here"
    lines = ["", wrap_line(f"{title}: {first['windows']:,} test windows; ADE {definition}")]
    lines += format_block(rows, ACCURACY_COLUMNS)
    if is_stochastic:
        truth = {"truth": [{"speed": 1, "slide": first["true_slide"]}]} if "slide" in first else {}
        lines += ["over all samples; foot skating is in m/s, and bone stretch in per cent"]
        lines += format_block(rows | truth, SAMPLE_COLUMNS)
    if LEAD_TIME_COLUMNS.keys() & first.keys():
        unit = "millimetres" if coordinates == 3 else "thousandths of the image"
        lines += [f"MPJPE by lead time, in {unit}", *format_block(rows, LEAD_TIME_COLUMNS)]
    for name, runs in groups.items():
        notes = [f"K = {run['samples']}, {run['sampled']}" for run in runs if "sampled" in run]
        notes += [run[key] for key in ("unfinished", "edited") for run in runs if key in run]
        if np.mean([run["ade"] for run in runs]) >= first["repeat_last"]["ade"]:
            notes.append("it does not beat the zero-velocity baseline")
        if notes:
            lines.append(wrap_line(f"{name}: {'; '.join(dict.fromkeys(notes))}"))
    return "\n".join(lines)


def format_plan(run: Run, splits: Splits, paper_settings: Flags) -> str:
    """Say what will be trained: the data, the class and its loss, and our options that are on."""
    model, settings = run.model, run.settings
    loss = model.network.loss
    if model.residual and settings.loss == "distance":
        loss = model.residual.loss
    cue_keys = [run.body.cue_key] if run.body.cue_key else []
    lines = [
        f"{run.get_title()}, {splits.format_summary(cue_keys)}",
        f"the loss is {loss.__qualname__}, in {Path(loss.__code__.co_filename).name}",
    ]
    model_class = MODELS[settings.model]
    family = get_family(model_class)
    if family in ("affect", "diffusion"):
        options = "--loss distance" + ", --smooth and --contact" * (family == "diffusion")
        for method in find_overrides(model_class)[:1]:
            lines.append(f"{model_class.__name__} has its own {method}, which rules out {options}")
        words = [
            format_flag(key, value)
            for key, value in vars(settings).items()
            if value not in (None, paper_settings[key]) and key not in UNREPORTED_FLAGS
        ] + ["--normalize"] * model.normalizes
        lines.append(wrap_line(f"unlike the paper: {' '.join(words) or 'nothing'}"))
    size = sum(weight.numel() for weight in model.parameters())
    cue = run.build_windows(splits.clips["test"]).cue_label
    lines.append(f"{type(model.network).__name__}, {size:,} parameters, {cue}, on {run.device};")
    return "\n".join(lines)


def write_text(path: Path, text: str, signature: bytes) -> None:
    with open_output(path, signature, (path.suffix.lower(),)) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace", newline="")


def write_json(path: Path, content: object, signature: bytes) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n", signature)


def get_csv_signature(second_column: str) -> bytes:
    """Our tables begin with the column "data", and the second column tells their kind."""
    return rb'\A(\xef\xbb\xbf)?"data","%s"' % second_column.encode()


def escape_cell(cell: object) -> object:
    """Keep a spreadsheet from reading text as a formula, a number or a date."""
    is_unsafe = isinstance(cell, str) and re.match(r"[\s=+\-@]|[\d.][\d\s.,:/eE%+-]*$", cell)
    return f"'{cell}" if is_unsafe else cell


def write_csv(path: Path, rows: list[Metrics]) -> None:
    """For a spreadsheet: with a BOM, with text quoted, and without nested values."""
    values = {key: value for row in rows for key, value in row.items()}
    columns = [key for key in values if not isinstance(values[key], dict | list)]
    content = io.StringIO()
    writer = csv.writer(content, quoting=csv.QUOTE_STRINGS)
    writer.writerow(columns)
    writer.writerows(map(escape_cell, map(row.get, columns)) for row in rows)
    write_text(path, "\N{BYTE ORDER MARK}" + content.getvalue(), get_csv_signature(columns[1]))


# The verdict --------------------------------------------------------------------------------------
# Windows overlap, so they are not independent evidence. Chance enters through who was tested, and
# through each training: a lucky training is lucky for all its subjects. The interval covers both.

CONFIDENCE = 0.95
MIN_SUBJECTS = 5
HELPS, HURTS, CANNOT_TELL = "helps", "hurts", "cannot tell"


class Comparison(NamedTuple):
    gain: float  # in per cent of the control's error; above zero, the method lowered the error
    low: float  # of the gain's interval; NaN if there is none
    high: float
    verdict: str
    reason: str = ""  # why there is no interval

    def format_sentence(self, name: str) -> str:
        if self.reason:
            return f"{CANNOT_TELL}: {self.reason} ({name} gains {self.gain:+.1f}%, no interval)"
        figures = f"gain {self.gain:+.1f}%, 95% interval {self.low:+.1f}% to {self.high:+.1f}%"
        if self.verdict == CANNOT_TELL:
            bound = math.floor(10 * self.high + 1) / 10
            return f"{CANNOT_TELL}: {name} gains less than {bound:g}% here ({figures})"
        return f"{name} {self.verdict} ({figures})"


@cache
def compute_t_quantile(degrees_of_freedom: int) -> float:
    """The t for which Student's distribution has CONFIDENCE of its mass between -t and t."""
    # With t = sqrt(degrees) tan(angle), the density is cos(angle)^(degrees - 1), on a finite range.
    angles = np.linspace(0, np.pi / 2, 20_001)
    density = np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees_of_freedom - 1)
    mass = np.append(0, density.cumsum()) / density.sum()
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(CONFIDENCE, mass, angles))


def compute_half_width(values: ndarray) -> float:
    """Half the width of the confidence interval of their mean: t s / sqrt(n)."""
    return compute_t_quantile(len(values) - 1) * float(values.std(ddof=1)) / math.sqrt(len(values))


def explain_missing_interval(subject_count: int, training_count: int) -> str:
    """Why no verdict is possible, whatever the errors are; empty if one is."""
    if subject_count < MIN_SUBJECTS:
        return f"fewer than {MIN_SUBJECTS} test subjects"
    return "one training cannot show its own variance" if training_count < 2 else ""


def compute_subject_means(errors: Errors) -> ndarray:
    values = defaultdict(list)
    for training in errors:
        for subject, error in training.items():
            values[subject].append(error)
    return np.array([np.mean(x) for x in values.values()])


def compare_errors(method: Errors, control: Errors) -> Comparison:
    """The trainings are paired in order, and all subjects are weighted equally."""
    scale = 100 / (float(compute_subject_means(control).mean()) or math.nan)
    gains = [{name: scale * (b[name] - a[name]) for name in a} for a, b in zip(method, control)]
    by_subject = compute_subject_means(gains)
    by_training = np.array([np.mean([*training.values()]) for training in gains])
    gain = float(by_subject.mean())
    if reason := explain_missing_interval(len(by_subject), len(gains)):
        return Comparison(gain, math.nan, math.nan, CANNOT_TELL, reason)
    # Folds test different people, so their variance holds part of the subjects' variance already:
    # all of it with one seed, and none without folds.
    fold_count = len(set(map(frozenset, gains)))
    uncovered = 1 - (fold_count - 1) / (len(gains) - 1)
    # Each variance has its own t, so that a few trainings cannot borrow the subjects' certainty.
    subjects = compute_half_width(by_subject)
    trainings = compute_half_width(by_training)
    half_width = max(math.sqrt(trainings**2 + uncovered * subjects**2), subjects)
    verdict = HELPS if gain > half_width else HURTS if gain < -half_width else CANNOT_TELL
    return Comparison(gain, gain - half_width, gain + half_width, verdict)


# Several runs -------------------------------------------------------------------------------------


def group_by_seed(runs: dict[str, Run]) -> list[list[str]]:
    """Group the runs that differ only in their seed. A repeated seed begins a new group."""
    groups: dict = defaultdict(dict)
    repeats: Counter = Counter()
    for name, run in runs.items():
        # Each seed chooses its own temperature.
        values = run.config | {"temperature": None} | vars(run.settings) | {"test_windows": None}
        seed = values.pop("seed")
        code = sorted(run.code.values())
        identity = str([sorted(values.items()), run.record.split, run.unfinished, code])
        repeats[identity, seed] += 1
        groups[identity, repeats[identity, seed]][seed] = name
    return [[group[seed] for seed in sorted(group)] for group in groups.values()]


def get_group_name(group: Sequence[str]) -> str:
    return group[0] + f" and {len(group) - 1} more" * (len(group) > 1)


def format_comparison(runs: dict[str, Run], subjects: dict[str, Subjects], metric: str) -> str:
    """The settings that tell the rows apart, and the verdict on each row against the first."""
    groups = group_by_seed(runs)
    lines = []
    settings = [vars(runs[group[0]].settings) for group in groups]
    settings = [x | dict.fromkeys(find_unsupported_flags(MODELS[x["model"]])) for x in settings]
    for key in dict.fromkeys(key for flags in settings for key in flags):
        values = [flags.get(key) for flags in settings]
        if len({str(value or None) for value in values}) > 1:  # a missing flag is off
            lines.append(f"  {format_flag(key)}: {' | '.join(map(str, values))}")
    if lines:
        lines.insert(0, "settings that differ, in the order of the rows:")
    errors = {name: {key: x[metric] for key, x in subjects[name].items()} for name in runs}
    for group in groups[1:]:
        sides = list(zip(*zip(group, groups[0])))  # both with as many seeds as the shorter has
        comparison = compare_errors(*([errors[name] for name in side] for side in sides))
        title = " against ".join(map(get_group_name, sides))
        lines.append(f"{metric} of {title}, with subjects weighted equally:")
        lines.append("  " + comparison.format_sentence("it"))
        if comparison.reason:
            lines.append("  experiments.tables with --folds tests every subject")
    return "\n".join(map(wrap_line, lines))
