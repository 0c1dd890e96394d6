"""Score runs on their test split, beside two baselines that need no learning.

    python evaluate.py runs/gat-30 runs/pose-30      compare runs
    python evaluate.py runs/gat-30 --cue shuffled    does the model really use its cue?
    python evaluate.py forecasts.npz                 another program's past, truth and futures

Errors are in the data's own units. docs/runs.md defines every metric.

Axes: N test windows, B those in one chunk, M neighbours, K samples, H observed frames, F future
frames, J joints, C coordinates.
"""

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from datasets import Batch, Body, Windows, get_floor_position
from sample import SCORED_SIGNATURE, get_body_arrays, write_arrays
from sources.clip import PROTOCOLS, Clip
from sources.files import InputError, convert_errors, list_archive_keys, load_array
from support import cli, reporting
from support.checkpoints import METRICS_SIGNATURE, check_command_output
from support.devices import use_seed
from support.forecasters import Sampling
from support.reporting import Metrics, Scores, Subjects
from support.runs import Run, add_run_flags, load

MIN_VISIBILITY = 0.5  # from which a landmark counts as seen, as in MediaPipe
PENETRATION_DEPTH = 0.02  # metres under the floor
CHUNK_SIZE = 256  # futures in memory at a time


def check_shapes(futures: Tensor, truth: Tensor, prefix: str = "") -> None:
    """Without this, futures that lack their K axis would broadcast to a flattering score."""
    if futures.ndim != 5 or not futures.numel() or futures[:, 0].shape != truth.shape:
        shapes = f"futures has shape {tuple(futures.shape)} and truth {tuple(truth.shape)}"
        raise InputError(f"{prefix}{shapes}, expected (N, K, F, J, C) and (N, F, J, C)")


# Distances of joints: the affect paper's metrics --------------------------------------------------


def compute_joint_errors(
    futures: Tensor, truth: Tensor, visibility: Tensor | None = None
) -> Scores:
    """Its section 4.5. Several samples are averaged, so that this is the error of one sample."""
    check_shapes(futures, truth)
    distances = (futures - truth[:, None]).norm(dim=-1)  # (B, K, F, J)
    distance = distances.mean(dim=1)  # (B, F, J)
    scores = {"mse": distances.square().mean(dim=(1, 2, 3)) / truth.shape[-1]}
    scores["mpjpe"] = scores["ade"] = distance.mean(dim=(1, 2))  # equal by definition
    scores |= {"fde": distance[:, -1].mean(dim=1), "by_frame": distance.mean(dim=2)}
    if visibility is not None:
        is_visible = (visibility >= MIN_VISIBILITY).float()  # (B, F, J)
        scores["mpjpe_visible"] = (distance * is_visible).mean(dim=(1, 2))
        scores["mpjpe_visible/"] = is_visible.mean(dim=(1, 2))
    return scores


def compute_lead_time_errors(by_frame: Tensor, fps: float) -> Scores:
    """MPJPE (B, F) at fixed lead times, in millimetres, interpolated between frames."""
    errors = 1000 * pad(by_frame, (1, 0))  # 0 at time 0
    scores = {}
    for time in reporting.LEAD_TIMES:
        frame = time * fps / 1000
        if 0 < frame <= by_frame.shape[1]:
            before = errors[:, int(frame)]
            scores[f"mpjpe_{time}ms"] = before.lerp(errors[:, math.ceil(frame)], frame % 1)
    return scores


# The best of K futures: the metrics of DLow and HumanMAC ------------------------------------------


def compute_pose_errors(futures: Tensor, truth: Tensor) -> Scores:
    """Distances between whole poses."""
    check_shapes(futures, truth)
    distance = (futures - truth[:, None]).flatten(3).norm(dim=-1)  # (B, K, F)
    return {
        "ade": distance.mean(dim=2).amin(dim=1),  # the best sample over all frames
        "fde": distance[:, :, -1].amin(dim=1),  # the best sample at the last frame
        "by_frame": distance.mean(dim=1),  # (B, F)
        "mean_ade": distance.mean(dim=(1, 2)),
        "seam": distance[:, :, 0].mean(dim=1),
    }


class Neighbours:
    """MMADE and MMFDE: errors against the future of each window with a similar last pose."""

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        self.protocol = PROTOCOLS[windows.body.protocol]
        self.last_frames = windows.all_starts + windows.observe - 1  # (N,)
        last_poses = windows.pose[self.last_frames, None]  # (N, 1, J, C)
        self.origins = self.get_origin(last_poses)
        self.last_poses = (last_poses - self.origins).flatten(1)

    def get_origin(self, past: Tensor) -> Tensor:
        return get_floor_position(past) * (not self.protocol.world_neighbours)

    def compute_errors(self, futures: Tensor, past: Tensor) -> Tensor:
        """For each sample and each neighbour of one window: ADE and FDE, (2, K, M)."""
        origin = self.get_origin(past[None])[0]
        pose_distance = (self.last_poses - (past[-1:] - origin).flatten()).norm(dim=1)  # (N,)
        neighbours = (pose_distance < self.protocol.neighbour_radius).nonzero()[:, 0]  # itself too
        samples = (futures - origin).flatten(2).transpose(0, 1)  # (F, K, J C)
        offsets = torch.arange(1, self.windows.horizon + 1)[:, None]
        errors = []
        for index in neighbours.split(64):  # a few at a time, so that memory does not grow
            truths = self.windows.gather_poses(self.last_frames[index] + offsets)  # (F, M, J, C)
            truths -= self.origins[index, 0]
            distance = torch.cdist(samples, truths.flatten(2))  # (F, K, M)
            errors.append(torch.stack([distance.mean(dim=0), distance[-1]]))
        return torch.cat(errors, dim=2)


# Every sample: calibration and realism ------------------------------------------------------------


def compute_diversity_metrics(futures: Tensor, truth: Tensor, by_frame: Tensor) -> Scores:
    """Is the truth like one more sample? `by_frame` (B, F) is the samples' mean error."""
    check_shapes(futures, truth)
    count = futures.shape[1]
    if count == 1:
        return {"apd": torch.zeros(len(futures)), "energy": by_frame.mean(dim=1)}
    # Pairs among the first 100 samples say enough, and their number stays bounded.
    poses = (futures[:, :100] - futures[:, :1]).flatten(3).transpose(1, 2)  # (B, F, K, J C)
    first, second = torch.triu_indices(poses.shape[2], poses.shape[2], offset=1)
    pair_distance = torch.cdist(poses, poses)[:, :, first, second]  # (B, F, pairs)
    # The energy score, E |sample - truth| - 1/2 E |sample - sample'|, of each frame
    energy = by_frame - pair_distance.mean(dim=2) / 2  # (B, F)
    # The truth's rank among the sorted samples tells whether it lies between their 5% and 95%.
    rank = (futures < truth[:, None]).sum(dim=1)  # (B, F, J, C)
    margin = 0.05 * (count - 1)
    is_inside = (torch.minimum(rank, count - rank) - margin).clamp(0, 1)
    is_free = (truth != 0).any(dim=1, keepdim=True).expand_as(truth)  # not a root pinned at 0
    return {
        "apd": pair_distance.norm(dim=1).mean(dim=1),
        "energy": energy.mean(dim=1),
        "by_frame": energy,
        "cover": (is_inside * is_free).mean(dim=(1, 2, 3)),
        "cover/": is_free.float().mean(dim=(1, 2, 3)),
    }


def compute_gait_metrics(futures: Tensor, batch: Batch, feet: list[int], fps: float) -> Scores:
    """Do the samples move as the truth does? "speed/" is what "speed" is divided by."""
    check_shapes(futures, batch.future)
    scores = {}
    for suffix, motion in (("", futures), ("/", batch.future[:, None])):
        start = batch.past[:, None, -1:].expand(-1, motion.shape[1], -1, -1, -1)
        velocity = fps * motion.diff(dim=2, prepend=start)  # (B, K, F, J, C)
        limb_velocity = velocity - velocity[:, :, :, :1]
        scores[f"speed{suffix}"] = limb_velocity.norm(dim=-1).mean(dim=(1, 2, 3))
        scores[f"end_speed{suffix}"] = velocity[:, :, -1, 0].norm(dim=-1).mean(dim=1)
        if feet:  # foot skating: the horizontal speed of the slower foot
            skating = velocity[:, :, :, feet, :2].norm(dim=-1).amin(dim=-1)  # (B, K, F)
            scores["true_slide" if suffix else "slide"] = skating.mean(dim=(1, 2))
    if feet:  # ground penetration
        floor = torch.cat([batch.past, batch.future], dim=1)[:, :, feet, 2].amin(dim=(1, 2))
        lowest = futures[:, :, :, feet, 2].amin(dim=-1)  # (B, K, F)
        is_sunk = lowest < floor[:, None, None] - PENETRATION_DEPTH
        scores["sunk"] = is_sunk.float().mean(dim=(1, 2))
    return scores


def compute_bone_stretch(futures: Tensor, past: Tensor, parents: tuple[int, ...]) -> Tensor:
    """Each sample's mean change of bone length since the last observed frame, in per cent."""
    index = torch.tensor([joint if parent < 0 else parent for joint, parent in enumerate(parents)])
    last = past[:, None, -1:]
    observed = (last - last.index_select(-2, index)).norm(dim=-1)  # (B, 1, 1, J)
    predicted = (futures - futures.index_select(-2, index)).norm(dim=-1)  # (B, K, F, J)
    is_bone = observed > 1e-5  # the root has none, and some skeletons have bones of length zero
    change = (predicted / observed - 1).abs().where(is_bone, 0).mean(dim=2)  # (B, K, J)
    return 100 * change.sum(dim=-1) / is_bone.sum(dim=-1)[:, 0].clamp(min=1)  # (B, K)


# Scoring a run ------------------------------------------------------------------------------------


def compute_baselines(batch: Batch) -> dict[str, Tensor]:
    """Zero velocity repeats the last pose. Constant velocity moves it as the root has moved."""
    last, root = batch.past[:, -1:], batch.past[:, :, :1]
    velocity = root.diff(dim=1).mean(dim=1, keepdim=True)  # (B, 1, 1, C)
    time = torch.arange(1, batch.future.shape[1] + 1)[:, None, None]
    return {
        "repeat_last": last.expand_as(batch.future)[:, None],  # (B, 1, F, J, C)
        "constant_velocity": (last + time * velocity)[:, None],
    }


def generate_forecasts(run: Run, windows: Windows, sampling: Sampling) -> Iterator[Tensor]:
    """A few windows at a time, so that memory does not grow with the size of the split."""
    size = max(1, CHUNK_SIZE // sampling.samples) if run.model.is_stochastic else CHUNK_SIZE
    with use_seed(sampling.seed, run.device):
        for start in range(0, len(windows), size):
            past, cue, _ = windows[start : start + size]
            yield run.predict_horizon(past, cue, sampling)


def compute_errors(run: Run, futures: Tensor, truth: Tensor) -> Scores:
    metric = compute_pose_errors if run.model.is_stochastic else compute_joint_errors
    return metric(futures, truth)


def compute_validation_score(run: Run, windows: Windows, temperature: float | None = None) -> float:
    """Return ADE, by which weights are chosen; or with a `temperature`, the energy score.

    To be quick, a diffusion model samples 10 futures in at most 20 steps. A designed set of futures
    is scored whole.
    """
    settings = run.settings
    sampling = Sampling(temperature=temperature)
    if settings.starts and not temperature:
        sampling = Sampling(samples=settings.starts)
    elif run.model.is_stochastic and settings.sample_steps:
        sampling = Sampling(10, min(settings.sample_steps, 20), temperature)
    values: list[float] = []
    for futures in generate_forecasts(run, windows, sampling):
        truth = windows[len(values) : len(values) + len(futures)].future
        scores = compute_errors(run, futures, truth)
        if temperature:
            scores |= compute_diversity_metrics(futures, truth, scores["by_frame"])
        values += scores["energy" if temperature else "ade"].tolist()
    return float(np.mean(values))


def score_chunk(
    futures: Tensor,
    windows: Windows,
    chunk: slice,
    is_stochastic: bool,
    neighbours: Neighbours | None,
) -> dict[str, Scores]:
    """Score the "run" and the baselines."""
    batch = windows[chunk]
    body = windows.body
    visibility = None
    if windows.visibility is not None:
        frames = windows.starts[chunk, None] + windows.observe + torch.arange(windows.horizon)
        visibility = windows.visibility[frames]
    rows = {"run": futures} | compute_baselines(batch)
    results = {}
    for name, row in rows.items():
        scores = results[name] = compute_joint_errors(row, batch.future, visibility)
        scores |= compute_lead_time_errors(scores["by_frame"], body.fps)
        if is_stochastic:
            del scores["mse"]
            scores |= compute_pose_errors(row, batch.future)
            scores |= compute_diversity_metrics(row, batch.future, scores["by_frame"])
            scores |= compute_gait_metrics(row, batch, list(body.feet), body.fps)
            if body.parents:
                scores["stretch"] = compute_bone_stretch(row, batch.past, body.parents).mean(dim=1)
    if neighbours:  # all rows at once, as gathering the neighbours' futures is the slow part
        samples = torch.cat([*rows.values()], dim=1)
        errors = list(map(neighbours.compute_errors, samples, batch.past))  # each (2, K + 2, M)
        for name, indices in zip(rows, (slice(-2), slice(-2, -1), slice(-1, None))):
            best = torch.stack([x[:, indices].amin(dim=1).mean(dim=1) for x in errors])  # (B, 2)
            results[name]["mmade"], results[name]["mmfde"] = best.T
    return results


def score_windows(
    source: Run | Tensor,  # a run, or its futures (N, K, F, J, C)
    windows: Windows,
    sampling: Sampling,
    is_stochastic: bool,  # whether to use the metrics for samples
    saved_futures: list[Tensor] | None = None,  # collects the futures
) -> tuple[Metrics, dict[str, Subjects]]:
    """Return the content of metrics.json, and each subject's means for the "run" and baselines."""
    if isinstance(source, Run):
        chunks = generate_forecasts(source, windows, sampling)
        notes = source.model.describe_sampling(sampling) | source.get_warnings()
    else:
        chunks = iter(source.split(8))
        notes = {"samples": source.shape[1], "sampled": "read from the file"}
    # A file of forecasts may hold only a part of its split, and so not all of the neighbours.
    has_neighbours = is_stochastic and windows.clips[0].kind != "scored"
    neighbours = Neighbours(windows) if has_neighbours else None
    # One array for each metric: many small ones among the large futures would fragment the memory.
    results: dict[str, Scores] = defaultdict(dict)
    progress = cli.Progress("testing", len(windows))
    chunk = slice(0, 0)
    for futures in chunks:
        chunk = slice(chunk.stop, chunk.stop + len(futures))
        rows = score_chunk(futures, windows, chunk, is_stochastic, neighbours)
        if isinstance(source, Run) and (gates := source.gates(*windows[chunk][:2])) is not None:
            rows["run"]["gate_mean"] = gates.mean(dim=1)
        for name, scores in rows.items():
            for metric, values in scores.items():
                if chunk.start == 0:
                    results[name][metric] = torch.empty(len(windows), *values.shape[1:])
                results[name][metric][chunk] = values
        if saved_futures is not None:
            saved_futures.append(futures)
        progress.print_update(chunk.stop)
    means = {name: reporting.average_scores(row) for name, row in results.items()}
    subjects = {name: reporting.average_by_subject(row, windows) for name, row in results.items()}
    return means.pop("run") | notes | means, subjects


def evaluate(run: Run, windows: Windows, sampling: Sampling) -> Metrics:
    return score_windows(run, windows, sampling, run.model.is_stochastic)[0]


# Another program's forecasts ----------------------------------------------------------------------


def read_forecasts(path: str) -> tuple[Tensor, Windows]:
    """Return the futures of a file as --save writes it, and its windows, each as a clip."""
    keys = {"past", "truth", "futures", "fps", "joints", "parents"} & {*list_archive_keys(path)}
    arrays: dict = {key: load_array(path, key) for key in keys}
    cause = f"{path}: needs past, truth and futures, as finite numbers"
    with convert_errors(cause, KeyError, TypeError, ValueError):
        past, truth, futures = (
            torch.from_numpy(np.asarray_chkfinite(arrays.pop(key), np.float32))
            for key in ("past", "truth", "futures")
        )
    check_shapes(futures, truth, f"{path}: ")
    if past.ndim != 4 or past.shape[1] < 2 or past[:, 0].shape != truth[:, 0].shape:
        raise InputError(f"{path}: past has shape {tuple(past.shape)}, expected (N, H >= 2, J, C)")
    arrays.setdefault("fps", 30)
    poses = torch.cat([past, truth], dim=1).numpy()
    clips = [Clip(pose, source=path, kind="scored", **arrays) for pose in poses]
    body = Body.of(clips, None)
    # Without a frame rate there are no lead times, and no speeds in metres a second.
    body = replace(body, fps=clips[0].fps) if "fps" in keys else replace(body, fps=0, feet=())
    return futures, Windows(clips, body, past.shape[1], truth.shape[1], dense=True)


# The command --------------------------------------------------------------------------------------


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("runs", nargs="+", help="directories that train.py wrote, or .npz files of forecasts")
    add("--cue", help="swap in real, none, shuffled, random or an array's key at test time")
    add("--test-windows", type=cli.parse_count, help="score so many, evenly spaced")
    add("--json", type=Path, help="write the metrics to this file")
    add("--csv", type=Path, help="write the table to this file, with a row for each run")
    add("--save", type=Path, help="write past, cue, truth and futures to this .npz (one run only)")
    cli.add_flags(parser, Sampling)
    add_run_flags(parser)
    return parser


def check_same_windows(windows: dict[str, Windows]) -> None:
    for (first, a), (second, b) in pairwise(windows.items()):
        shapes = {(len(x), x.observe, x.horizon, x.pose.shape[1:]) for x in (a, b)}
        if len(shapes) > 1 or not all(
            torch.allclose(a.pose[a.starts + frame], b.pose[b.starts + frame], atol=1e-4)
            for frame in range(a.observe + a.horizon)
        ):
            raise InputError(
                f"{first} and {second} have different test windows; "
                "they need the same data, --observe, --horizon and --fold"
            )


def load_runs(
    names: list[str], flags: Namespace, cue: str | None = None, count: int | None = None
) -> tuple[dict[str, Run], dict[str, Windows]]:
    """Load the runs, each with at most `count` test windows, which must be the same in all."""
    runs = {name: load(name, flags.device) for name in names}
    arguments = cue, flags.data, cli.get_read_options(flags)
    windows = {name: run.test_windows(*arguments).thinned(count) for name, run in runs.items()}
    check_same_windows(windows)
    return runs, windows


def main(argv: list[str] | None = None) -> None:
    flags = make_parser().parse_args(argv)
    for path, signature, suffix in (
        (flags.json, METRICS_SIGNATURE, ".json"),
        (flags.save, SCORED_SIGNATURE, ".npz"),
        (flags.csv, reporting.get_csv_signature("run"), ".csv"),
    ):
        if path:  # before the work, not after it
            check_command_output(path, signature, (suffix,), [*flags.runs, flags.data])
    sampling = Sampling(**cli.get_explicit_flags(flags, Sampling))
    files = {name: read_forecasts(name) for name in flags.runs if name.lower().endswith(".npz")}
    count = flags.test_windows or min((len(futures) for futures, _ in files.values()), default=None)
    runs, windows = load_runs([x for x in flags.runs if x not in files], flags, flags.cue, count)
    sources: dict[str, Run | Tensor] = dict(runs)
    for name, (file_futures, file_windows) in files.items():
        subset = windows[name] = file_windows.thinned(count)
        sources[name] = file_futures[subset.get_clip_index(subset.starts)]
    check_same_windows(windows)
    first, test = next(iter(windows.items()))
    windows |= dict.fromkeys(files, test)  # a run's windows know the subjects and the skeleton
    if flags.cue not in (None, "none") and not any(run.body.cue_key for run in runs.values()):
        raise InputError(f"--cue {flags.cue}: {first} was trained without a cue")
    if flags.save and (len(sources) > 1 or not runs):
        raise InputError("--save holds the forecasts of one run; name only one")
    if flags.save:
        runs[first].check_future_size(len(test), sampling, test.horizon)

    # If one row has samples, all get the metrics for samples, so that a column is one metric.
    is_stochastic = any(
        x.model.is_stochastic if isinstance(x, Run) else x.shape[1] > 1 for x in sources.values()
    )
    futures: list[Tensor] | None = [] if flags.save else None
    results, subjects = {}, {}
    for name, source in sources.items():
        results[name], rows = score_windows(source, windows[name], sampling, is_stochastic, futures)
        subjects[name] = rows["run"]

    groups = {}
    for group in reporting.group_by_seed(runs):
        label = f"{reporting.get_group_name(group)} ({windows[group[0]].cue_label})"
        groups[label] = [results[name] for name in group]
    groups |= {name: [results[name]] for name in files}
    title = runs[first].describe_data(flags.data) if runs else first
    print(reporting.format_table(title, groups, test.body.coordinates))
    if len(runs) > 1:
        print(reporting.format_comparison(runs, subjects, "energy" if is_stochastic else "mpjpe"))
    if flags.json:
        content = results if len(results) > 1 else results[first]
        reporting.write_json(flags.json, content, METRICS_SIGNATURE)
    if flags.csv:
        results |= {name: results[first][key] for key, name in reporting.BASELINES.items()}
        cues = {name: windows[name].cue_label for name in runs}
        lines = [dict(data=title, run=name, cue=cues.get(name)) | results[name] for name in results]
        reporting.write_csv(flags.csv, lines)
    if futures:
        arrays = get_body_arrays(test.body) | dict(zip(("past", "cue", "truth"), test[:]))
        arrays |= {"futures": torch.cat(futures), "scored_by_motioncue": True}
        write_arrays(flags.save, SCORED_SIGNATURE, arrays)


if __name__ == "__main__":
    cli.run_command(main)
