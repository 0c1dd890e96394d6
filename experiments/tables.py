"""Redo a paper's tables, and ask whether its cue really helps.

    python -m experiments.tables affect --out results/talkers      the affect paper's Tables 1 and 2
    python -m experiments.tables gaze --data PATH --out results/mine    GazeMoDiff and its baselines
    python -m experiments.tables gaze --data PATH --model gat --folds 4 --seeds 1 --out results/all
    python -m experiments.tables claims                            both papers, claim by claim

Trains what is missing, resumes what was interrupted and reuses the rest. Writes Markdown, CSV and a
figure. train.py's flags are passed on to every run.
"""

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

import json
import multiprocessing
import os
import re
import signal
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import train
from datasets import Body, Windows, find_cue_key, sample_donor_starts
from evaluate import score_windows
from experiments import claims, report
from experiments.claims import Row
from sources.clip import Clip, get_cue_geometry
from sources.files import PICTURE_SIGNATURE, InputError, check_output
from sources.loading import get_data_name, read_clips
from sources.records import PLANTED
from sources.splits import Splits
from support import checkpoints, cli, devices, rendering, reporting, runs
from support.checkpoints import CHECKPOINT, METRICS
from support.settings import resolve_paths

SCORES, MARKDOWN_SIGNATURE = "scores.json", b"Written by motioncue: "
# For each paper: its default data, model and horizons.
PAPERS = {
    "affect": ("simulated-talkers", "gat", {15, 30, 60, 90}),
    "gaze": ("simulated-walkers", "gazemodiff", {60}),
}
# Beside --fold and --init, the flags that each table sets for itself.
FIXED_FLAGS = {
    "affect": "model",
    "gaze": "",
    "claims": "model cue horizon horizons dct_coefficients plant verdict_only",
}
# These tell a table's runs apart, or do not shape the weights.
ROW_SETTINGS = "model cue horizon seed fold test_windows"
PLANTED_LEAD = 2 / 3  # how far a planted cue looks ahead, as a fraction of the horizon
PLANTED_NOISE = 0.25  # in each frame, as a fraction of the mean displacement


class Job(NamedTuple):
    """One training, and the rows that test it."""

    directory: Path
    settings: train.Settings
    splits: Splits
    device: str
    rows: list[Row]


# From flags to jobs -------------------------------------------------------------------------------


def plant_cue(splits: Splits, key: str) -> Splits:
    """The positive control: replace the cue by a noisy one that is made from the real future.

    If a table finds this cue and not the recorded one, its null is the data's and not the model's.
    """
    lead = round(PLANTED_LEAD * splits.horizon)
    rng = np.random.default_rng(0)

    def compute_displacement(clip: Clip) -> np.ndarray:
        later = clip.pose.take(np.arange(len(clip)) + lead, axis=0, mode="clip")
        return (later - clip.pose).reshape(len(clip), -1)  # (T, J C)

    clips = splits.clips["train"]
    geometry = get_cue_geometry(key)
    training = np.vstack([*map(compute_displacement, clips)])
    width = next(clip.get_streams()[key].shape[1] for clip in clips if clip.has_values(key))
    # A direction or a point follows the root. Another cue has the principal components.
    axes = np.eye(training.shape[1]) if geometry else np.linalg.svd(training.T @ training).U
    axes = axes.take(range(width), axis=1, mode="wrap")  # (J C, A)
    scale = abs(training @ axes).mean() + 1e-9

    def plant_clip(clip: Clip) -> Clip:
        cue = rng.normal(compute_displacement(clip) @ axes / scale, PLANTED_NOISE)  # (T, A)
        if geometry == "direction":
            cue[:, 2:] = -2  # it points down at the destination, so its angle gives the distance
            cue /= np.linalg.norm(cue, axis=1, keepdims=True)
        else:
            cue = clip.pose[:, 0] + scale * cue if geometry else 0.5 + 0.5 * np.tanh(cue / 2)
        clip = clip.replace_streams({key: cue})
        clip.cue_digest = PLANTED  # so that evaluate.py refuses the run
        return clip

    return replace(splits, clips={key: [*map(plant_clip, x)] for key, x in splits.clips.items()})


def plan_jobs(arguments: Namespace, paper: str, selected: claims.Claims) -> list[Job]:
    """Return the jobs that concern one paper, and add its claims to `selected`."""
    data, model, horizons = PAPERS[paper]
    is_claims = arguments.table == "claims"
    flags: dict = dict(data=data, test_windows=10**9)
    flags |= claims.FLAGS[paper] if is_claims else {}
    flags |= resolve_paths(cli.get_explicit_flags(arguments, train.Settings))
    model = arguments.model or model
    clips = read_clips(flags["data"], cli.get_read_options(arguments))
    cues = {key for clip in clips for key in clip.list_cues()}
    rows = []
    added: claims.Claims = {}
    if not is_claims:
        key = find_cue_key(f"real:{arguments.cue or ''}", (paper, "head"), clips, "pass --cue KEY")
        # Best-of-K errors move with the temperature, so samples are judged by the energy score.
        metric = "energy" if train.is_stochastic(train.MODELS[model]) else "mpjpe"
        if paper == "gaze" and metric == "mpjpe":
            flags.setdefault("observe", 15)  # GazeMoDiff's, which a sampling model has by default
        requested = {*(arguments.horizons or ()), arguments.horizon} - {None}
        for horizon in sorted(requested or horizons):
            horizon_claims, other_rows = claims.design_table(
                Row(model, key, horizon), metric, paper == "affect", "head" in cues, arguments.plant
            )
            added |= horizon_claims
            rows += other_rows * (not arguments.verdict_only)
    elif paper in cues:
        added = claims.list_affect_claims() if paper == "affect" else claims.list_gaze_claims()
    selected |= added
    rows[:0] = [row for group in added.values() for contrast in group for row in contrast[:2]]

    jobs: dict[str, Job] = {}
    splits: dict[Any, Splits] = {}
    folds = range(flags["folds"]) if "folds" in flags else [None]
    for row in dict.fromkeys(rows):
        row_flags = dict(zip(Row._fields, filter(None, row[:4])))
        row_flags["cue"] = key = row.cue.removeprefix("planted:")
        shared = train.resolve_settings(flags | row_flags)
        shared = train.fill_window(shared, clips[0].protocol)
        # Each fold has seeds of its own, or all would share one draw of the initial weights.
        for seed, (_, fold) in enumerate(product(range(arguments.seeds), folds), shared.seed):
            settings = replace(shared, seed=seed, fold=fold)
            index = row.horizon, fold
            split = splits[index] = splits.get(index) or train.split_data(settings, clips)
            for part in split.clips.values() if key.startswith("shuffled") else ():
                if len({clip.label for clip in part}) == 1:  # it may be too short to shuffle
                    windows = Windows(part, Body.of(part, None), split.observe, split.horizon)
                    sample_donor_starts(windows, torch.Generator())
            name = "{}-{}-{}-L{}-seed{}-fold{}".format(*row[:4], seed, fold)
            name = re.sub(r"\W", "-", re.sub("-(L|fold)None", "", name))  # gat-gaze-60-seed0
            split = split if key == row.cue else plant_cue(split, key)
            job = Job(arguments.runs / name, settings, split, arguments.device, [])
            jobs.setdefault(name, job).rows.append(row)
    return [*jobs.values()]


def check_stored_run(directory: Path, jobs: list[Job]) -> None:
    """A run is reused only if this command would train the same one: settings, data and code.

    A run that is not needed now must fit too, as its table is about to be replaced.
    """
    run = runs.load(directory, "cpu")
    needed = [job for job in jobs if job.directory == directory]
    stored = vars(run.settings)
    ignored = ROW_SETTINGS.split() + ["data"] * (not Path(stored["data"]).exists())  # if it moved
    differences = (
        [
            f"with {cli.format_flag(key)} {stored.get(key)}, but this table needs {value}"
            for key, value in vars(job.settings).items()
            if key not in ignored and stored.get(key) != value
        ]
        for job in needed or jobs
    )
    causes = min(differences, key=len)
    if not run.code or run.find_changed_code():
        causes = ["by other code: the model's source files have changed"]
    for job in needed:
        if run.record.split != run.record.from_splits(job.splits, "").split:
            causes.append("on other data")
    if causes:
        raise InputError(f"{directory}: was trained {causes[0]}; choose another --out")


# Running the jobs ---------------------------------------------------------------------------------


def get_cache_key(job: Job) -> str:
    return str([job.settings.test_windows, job.rows, (job.directory / CHECKPOINT).stat().st_mtime])


def read_scores(job: Job) -> Any:
    """For each row, the result of `score_windows`; None if they are stale."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads((job.directory / SCORES).read_bytes()).get(get_cache_key(job))


def complete_job(job: Job) -> Path:
    """Train or resume as train.py does, without its pictures. Then store each row's scores."""
    directory, settings, splits, device, rows = job
    checkpoint = None
    stored = []
    with checkpoints.lock_directory(directory):
        if (directory / CHECKPOINT).exists():
            checkpoint = checkpoints.load_checkpoint(directory)
            run = runs.restore_run(checkpoint, directory)
        else:
            run = train.create_run(settings, splits)
        run.model.to(device)
        train.fit(run, settings, splits, directory, checkpoint)
        for row in rows:
            with patch.dict(train.MODELS, {row.model: row.model_class} if row.model_class else {}):
                run = runs.load(directory, device)
            windows = run.build_windows(splits.clips["test"], row.test_cue)
            windows = windows.thinned(settings.test_windows)
            stored.append(score_windows(run, windows, row.sampling, run.model.is_stochastic))
        metrics, _ = stored[0]
        reporting.write_json(directory / METRICS, metrics, checkpoints.METRICS_SIGNATURE)
        reporting.write_json(directory / SCORES, {get_cache_key(job): stored}, b"Row")
    return directory


def start_worker() -> None:
    """One silent thread, as small networks gain little from a second. The parent handles Ctrl-C."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    parent: Any = multiprocessing.parent_process()  # a worker must not outlive it
    Thread(target=lambda: os._exit(parent.join() or 1), daemon=True).start()


def complete_jobs(jobs: list[Job], worker_count: int) -> None:
    """Say what lies ahead, and then do it."""
    pending = [job for job in jobs if not read_scores(job)]
    seconds = {}
    for _, settings, splits, device, rows in pending:
        if rows[0] not in seconds:  # building a run also finds what its row would refuse
            run = train.create_run(settings, splits)
            run.model.to(device)
            seconds[rows[0]] = train.estimate_seconds(run, settings, splits)
    worker_count = min(worker_count, len(pending) or 1)
    duration = cli.format_duration(sum(seconds[job.rows[0]] for job in pending) / worker_count)
    tests = [job.splits.clips["test"] for job in jobs if job.rows == jobs[0].rows]
    subjects = {clip.subject for clips in tests for clip in clips}
    if reason := reporting.explain_missing_interval(len(subjects), len(tests)):
        print(f"No verdict will be possible: {reason}; with 5 subjects, --folds 5 allows one.")
    print(f"{len(jobs)} runs, of which {len(pending)} are left to do, {worker_count} at a time")
    print(f"expected time: about {duration}")
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), start_worker)
    try:
        directories = (pool.map if worker_count > 1 else map)(complete_job, pending)
        for count, directory in enumerate(directories, 1):
            print(f"[{count}/{len(pending)}] {directory}")
    finally:
        pool.terminate_workers()  # this is safe: a checkpoint is written whole or not at all


# The command --------------------------------------------------------------------------------------


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m experiments.tables")
    add = parser.add_argument
    count = cli.make_number_parser(int, 1, 10_000)
    add("table", choices=FIXED_FLAGS)
    add("--out", type=Path, help="for the runs and the results (default: results/TABLE)")
    add("--figure", type=Path, help="a .png, .pdf or .svg (default: TABLE.png in --out)")
    add("--seeds", type=count, help="trainings of each model in each fold (3; claims: 1)")
    add("--horizons", type=count, nargs="+", help="in frames (affect: 15 30 60 90; gaze: 60)")
    add("--plant", action="store_true", help="also try a cue made from the real future")
    add("--verdict-only", action="store_true", help="leave out the rows that it does not need")
    add("--jobs", type=count, help="runs at a time (default: one to a core; on a GPU, one)")
    cli.add_flags(parser, train.Settings)
    cli.add_reading_flags(parser)
    devices.add_device_flag(parser)
    return parser


def collect_results(jobs: list[Job]) -> Any:
    """Return the Results, and two CSV files' lines: for each run, and for each run and subject."""
    results: report.Results = {}
    run_lines, subject_lines = [], []
    for name, job in product(("run", *reporting.BASELINES), jobs):
        seed = job.settings.seed
        fold = job.settings.fold
        data = get_data_name(job.settings.data)
        for row, (metrics, subjects) in zip(job.rows, read_scores(job)):
            if name != "run":
                row = Row(reporting.BASELINES[name], "", row.horizon)
                metrics = metrics[name]
            if (seed, fold) not in results.setdefault(row, {}):  # all rows have the same baselines
                results[row][seed, fold] = subjects[name]
                line = dict(data=data, method=row.label, horizon=row.horizon, seed=seed, fold=fold)
                run_lines.append(line | metrics)
                for subject, values in subjects[name].items():
                    subject_lines.append(line | {"subject": subject} | values)
    return results, run_lines, subject_lines


def main(argv: list[str] | None = None) -> None:
    arguments = make_parser().parse_args(argv)
    table = arguments.table
    arguments.device = str(devices.select_device(arguments.device))
    for key in f"fold init {FIXED_FLAGS[table]}".split():
        if str(getattr(arguments, key)) not in ("None", "False"):  # --fold 0 equals False
            raise InputError(f"{cli.format_flag(key)}: the table {table} sets that for itself")
    is_claims = table == "claims"
    stem = (arguments.out or Path("results", table)) / table
    arguments.seeds = arguments.seeds or (1 if is_claims else 3)
    arguments.runs = Path(f"{stem}-runs")

    # Check all that can be checked, so that no mistake shows only after an hour of training.
    markdown_path = Path(f"{stem}.md")
    figure_path = arguments.figure or f"{stem}.png"
    csv_paths = [Path(f"{stem}{name}.csv") for name in ("", "-subjects", "-verdicts")]
    check_output(markdown_path, MARKDOWN_SIGNATURE, (".md",))
    check_output(figure_path, PICTURE_SIGNATURE, (".png", ".pdf", ".svg"))
    for path in csv_paths:
        check_output(path, reporting.get_csv_signature("method"), (".csv",))
    selected: claims.Claims = {}
    papers = PAPERS if is_claims else [table]
    jobs = [job for paper in papers for job in plan_jobs(arguments, paper, selected)]
    if not jobs:
        raise InputError(f"{arguments.data}: has neither affect nor gaze, so no claim applies")
    if markdown_path.exists() and not arguments.runs.exists():
        raise InputError(f"{markdown_path}: its runs are gone; choose another --out")
    for path in arguments.runs.glob(f"*/{CHECKPOINT}"):
        check_stored_run(path.parent, jobs)

    try:
        with checkpoints.lock_directory(arguments.runs):
            core_count = torch.get_num_threads() if arguments.device == "cpu" else 1
            complete_jobs(jobs, arguments.jobs or core_count)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("; the same command continues from here") from None

    results, *sheets = collect_results(jobs)
    data = " and ".join({line["data"]: None for line in sheets[0]})
    topic = "The papers' claims" if is_claims else "Forecasts with and without the cue"
    title = f"{topic}, on {data}"
    verdicts = report.judge_claims(results, selected, is_claims)
    text = report.format_report(table, title, results, verdicts)
    footer = f"\n\nWritten by motioncue: `{' '.join(argv or sys.argv[1:])}`\n"
    reporting.write_text(markdown_path, text + footer, MARKDOWN_SIGNATURE)
    for path, lines in zip(csv_paths, [*sheets, [{"data": data} | line for line in verdicts]]):
        reporting.write_csv(path, lines)
    figure = rendering.create_figure(title, 7.5)
    figure.set_figwidth(13.3)  # a slide's 16:9
    if is_claims:
        report.draw_claims(figure, verdicts)
    else:
        report.draw_table(figure, results, selected, verdicts)
    rendering.add_legend(figure, "subjects are weighted equally")
    rendering.save_figure(figure_path, figure)
    print(f"\n{text}\n\nwrote {markdown_path}, its figure and three CSV files")


if __name__ == "__main__":
    cli.run_command(main)
