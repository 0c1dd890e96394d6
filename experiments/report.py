"""From the scores of a table's rows to its verdicts, its Markdown and its figure.

Every mean that is printed or drawn weights the test subjects equally, as the verdict does.
"""

import re
from itertools import product
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.claims import Claims, Contrast, Row
from support import rendering, reporting
from support.reporting import CANNOT_TELL, HELPS, HURTS, Metrics, Subjects

# For each row and each training's seed and fold: each test subject's metrics, and "by_frame".
type Results = dict[Row, dict[tuple[int, int | None], Subjects]]

HOLDS, FAILS = "holds", "does not hold"
HEADINGS = reporting.ACCURACY_COLUMNS | reporting.SAMPLE_COLUMNS
METRICS = ("energy", "mpjpe", "ade", "fde", "mmade", "mmfde", "apd", "gate_mean")
UNRANKED_METRICS = ("apd", "gate_mean")  # lower is not better
NOTE = """\
A gain is the per cent of the control's metric that the method saves. Its interval covers test
subjects and trainings. All means and gains weight the subjects equally. Errors are in the data's
units, the lowest is bold, and ± is the standard deviation over seeds. See docs/runs.md."""


def compute_seed_means(results: Results, row: Row, metric: str) -> np.ndarray:
    """For each seed, the mean over the subjects of all folds. NaN if the row has no such metric."""
    trainings = results[row]
    values = [x.get(metric, np.nan) for subjects in trainings.values() for x in subjects.values()]
    seed_count = len(trainings) // len({fold for _, fold in trainings})
    return np.reshape(values, (seed_count, -1)).mean(axis=1)


def compare_rows(results: Results, contrast: Contrast, frame: int | None = None) -> Any:
    """Return the reporting.Comparison over all future frames, or at one."""

    def get_errors(subjects: Subjects) -> Metrics:
        return {
            name: x[contrast.metric] if frame is None else x["by_frame"][frame]
            for name, x in subjects.items()
        }

    method, control = ([*map(get_errors, results[row].values())] for row in contrast[:2])
    return reporting.compare_errors(method, control)


def judge_claims(results: Results, claims: Claims, is_published: bool) -> list[Metrics]:
    """A line for each contrast. One failure refutes a published claim; a cue hurts if all fail."""
    lines = []
    success, failure, combine = (HOLDS, FAILS, any) if is_published else (HELPS, HURTS, all)
    for claim, contrasts in claims.items():
        group = [
            dict(method=x.method.label, horizon=x.method.horizon, control=x.control.label)
            | dict(metric=x.metric, published=x.published, threshold=x.threshold, claim=claim)
            | compare_rows(results, x)._asdict()
            for x in contrasts
        ]
        verdict = success if all(x["low"] > x["threshold"] for x in group) else CANNOT_TELL
        verdict = failure if combine(x["high"] < x["threshold"] for x in group) else verdict
        lines += [line | {"verdict": verdict} for line in group]
    return lines


# Markdown -----------------------------------------------------------------------------------------


def escape_markdown(name: str) -> str:
    """The names of data, cues and models come from users, and must stay plain text."""
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(name.split()))


def format_markdown(rows: list[Any]) -> str:
    """The first row is the heading. Cells are padded, so that they also align in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def format_scores(results: Results, rows: list[Row], *metrics: str) -> str:
    """A column for each metric and horizon of `rows`."""
    labels = {row.label: None for row in rows}
    columns = [["", *map(escape_markdown, labels)]]
    for metric, horizon in product(metrics, {row.horizon: None for row in rows}):
        seeds = {x: compute_seed_means(results, x, metric) for x in rows if x.horizon == horizon}
        # A planted cue has seen the future, so its error is no result.
        best = min(values.mean() for row, values in seeds.items() if "planted:" not in row.cue)
        cells = {}
        for row, values in seeds.items():
            mean = values.mean()
            if np.isfinite(mean):
                bold = "**" * int(mean == best and metric not in UNRANKED_METRICS)
                deviation = f" ± {values.std(ddof=1):.4f}" if np.ptp(values) else ""
                cells[row.label] = f"{bold}{mean:.4f}{bold}{deviation}"
        if cells:
            heading = f"{HEADINGS[metric][0]}, {horizon}f"
            columns.append([heading, *(cells.get(label, "-") for label in labels)])
    return format_markdown([*zip(*columns)])


def format_baseline_warning(results: Results) -> str:
    """By ADE, which every model has: for one future it equals MPJPE."""
    errors = {row: compute_seed_means(results, row, "ade").mean() for row in results}
    weak = [
        f"{row.label} at {row.horizon} frames"
        for row in results
        if row.cue and errors[row] >= errors[Row("zero velocity", "", row.horizon)]
    ]
    return f"Models that do not beat the zero-velocity baseline: {'; '.join(weak) or 'none'}."


def list_verdict_cells(verdicts: list[Metrics]) -> list[list[str]]:
    """The cells of each contrast. A claim and its verdict appear only in its first line."""
    rows = []
    previous = None
    for line in verdicts:
        is_first = line["claim"] != previous
        previous = line["claim"]
        templates = (
            "{claim}" * is_first,
            '"{method}" vs "{control}"',
            HEADINGS[line["metric"]][0],
            "{published:+.1f}%" if line["published"] else "-",
            "{gain:+.1f}% " + ("({reason})" if line["reason"] else "({low:+.1f} to {high:+.1f})"),
            "{verdict}" * is_first,
        )
        rows.append([template.format_map(line) for template in templates])
    return rows


def format_report(table: str, title: str, results: Results, verdicts: list[Metrics]) -> str:
    heading = "claim", "contrast", "metric", "published gain", "gain (95% interval)", "verdict"
    cells = [[*map(escape_markdown, row)] for row in [heading, *list_verdict_cells(verdicts)]]
    if table != "claims":  # nothing is published
        for row in cells:
            del row[3]
    parts = [f"# {escape_markdown(title)}", format_markdown(cells)]
    if table == "affect":
        fusions = [row for row in results if ":" not in row.cue and not row.variant]
        cues = [row for row in results if row.model not in ("pose", "concat")]
        parts += [
            "## Table 1: ways to fuse the cue",
            format_scores(results, fusions, "mpjpe", "fde"),
            "## Table 2: corrupted cues, retrained on or swapped in at test time",
            format_scores(results, cues, "mpjpe", "gate_mean"),
        ]
    else:
        for horizon in {row.horizon: None for row in results}:
            rows = [row for row in results if row.horizon == horizon]
            parts.append(format_scores(results, rows, *METRICS))
    return "\n\n".join([*parts, escape_markdown(format_baseline_warning(results)), NOTE])


# Figures ------------------------------------------------------------------------------------------


def draw_table(figure: Figure, results: Results, claims: Claims, verdicts: list[Metrics]) -> None:
    """For each horizon: a bar for each row, and each contrast's gain against lead time."""
    horizons = {line["horizon"]: line["verdict"] for line in verdicts[::-1]}  # the cue's verdict
    count = len(horizons)
    panels = figure.subplots(*(1, 2) if count == 1 else (2, count)).reshape(2, count)
    for horizon, (bars, curves) in zip(sorted(horizons), panels.T):
        contrasts = [x for group in claims.values() for x in group if x.method.horizon == horizon]
        rows = [x for x in results if x.horizon == horizon]
        metric = contrasts[0].metric
        for row in rows:
            error = compute_seed_means(results, row, metric).mean()
            gate = compute_seed_means(results, row, "gate_mean").mean()
            bar = bars.barh(row.label, error, color="0.25" if row == rows[0] else "0.7")
            bars.bar_label(bar, [f" {error:.4f}" + f", gate {gate:.2f}" * int(gate >= 0)])
        bars.set(xticks=[], xmargin=0.9, yinverted=True, frame_on=False)
        bars.set_title(f"{HEADINGS[metric][0]}, {horizon} frames", loc="left")
        bars.tick_params(labelleft=horizon == min(horizons))
        frames = np.arange(horizon) + 1
        for contrast in contrasts:
            gain, low, high, *_ = zip(*(compare_rows(results, contrast, x) for x in frames - 1))
            label = " vs ".join(row.label.split(", ")[1] for row in contrast[:2])
            curves.plot(frames, gain, label=label)
            curves.fill_between(frames, low, high, alpha=0.15)
        curves.axhline(0, color="gray")
        interval = "no interval" if verdicts[0]["reason"] else "95% interval"
        curves.set(xlabel="lead time in frames", ylabel=f"gain in %, {interval}")
        curves.set_title(f"{contrasts[0].method.cue}: {horizons[horizon]}", loc="left")


def draw_claims(figure: Figure, verdicts: list[Metrics]) -> None:
    """A forest plot, between the columns of the table."""
    text, panel = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
    colors = {HOLDS: rendering.FORECAST, FAILS: rendering.TRUTH}
    for y, (line, cells) in enumerate(zip(verdicts, list_verdict_cells(verdicts))):
        color = colors.get(line["verdict"], "gray")
        panel.errorbar(line["gain"], y, xerr=line["high"] - line["gain"], fmt="o", color=color)
        panel.plot(line["threshold"], y, "k|", ms=14, label="the gain that the claim needs")
        panel.plot(line["published"] or np.nan, y, "kx", label="published, on other data")
        text.text(0, y, cells[0], va="center", size=11)
        text.text(0.4, y, "{1}\n{2}: {4}".format(*cells), va="center", size=8.5)
        text.text(0.88, y, cells[5], va="center", weight="bold", color=color)
    panel.set_xscale("symlog", linthresh=10)  # the gate's gains are ten times the errors'
    panel.set(xlabel="gain in %, with our 95% interval", yticks=[], yinverted=True)
    panel.xaxis.set_major_formatter("{x:g}")
    text.set_axis_off()
