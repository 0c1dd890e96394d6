"""Forecast with a trained run, as a picture or as arrays.

    python sample.py runs/gat-30                                 a test window, as forecast.gif
    python sample.py runs/mine --input take.bvh --out next.npz   what follows the file's last frames
    python sample.py runs/mine --keep-last 5                     in-betweening, up to a known ending

From a notebook, NumPy in and NumPy out, in the clip's own coordinates:

    futures = load("runs/mine").forecast(past, cue, samples=50, seed=0)

Axes: N windows, K samples, H observed frames, F future frames, J joints, C coordinates.
"""

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch.nn.functional import normalize

from datasets import Body, Windows, parse_cue
from sources.clip import Clip
from sources.files import PICTURE_SIGNATURE, PICTURE_SUFFIXES, InputError, open_output
from sources.preprocessing import extract_window
from support import cli
from support.checkpoints import check_command_output, get_run_directory
from support.forecasters import Sampling
from support.runs import MAX_FRAMES, Run, add_run_flags, load

# An .npz lists its keys at its end. These tell our two kinds from clips and from others' forecasts.
FORECAST_SIGNATURE = rb"(?s)\A(?!.*(truth|pose)\.npy)(?=.*protocol\.npy).*futures\.npy"
SCORED_SIGNATURE = rb"scored_by_motioncue\.npy"


# Choosing a window --------------------------------------------------------------------------------


def select_example_window(windows: Windows) -> int:
    """A window in which something begins within a second: in 3D a turn, in 2D any change of pose.

    The recording alone decides, so no model is flattered. It is the 95th percentile, as the very
    top is often a tracking error.
    """
    now = windows.observe - 1
    lead = min(round(windows.body.fps), windows.horizon)
    frames = windows.starts[:, None] + torch.tensor([0, now, now + lead])  # (N, 3)
    poses = windows.pose[frames]  # (N, 3, J, C)
    if windows.body.coordinates == 3:
        left, right = windows.body.hip_pair
        features = normalize(poses[:, :, [left], :2] - poses[:, :, [right], :2], dim=-1)
    else:
        features = poses - poses[:, :, :1]
    change = features.diff(dim=1).norm(dim=-1)  # (N, 2, J or 1)
    if windows.visibility is not None:
        change = change * windows.visibility[frames].nan_to_num(1).amin(dim=1, keepdim=True)
    before, after = change.mean(dim=-1).T
    return int((after - before).argsort()[len(windows) * 19 // 20])


def get_window_clip(windows: Windows, index: int, frames: int) -> Clip:
    """One window and up to `frames` of what follows, with its cue as the model gets it."""
    clip_index = int(windows.get_clip_index(windows.starts[index]))
    start = int(windows.starts[index] - windows.clip_offsets[clip_index])
    clip = windows.clips[clip_index][start : start + windows.observe + frames]
    if not windows.body.cue_key:
        return clip
    cue = np.full((len(clip), windows.body.cue_dim), np.nan)
    cue[: windows.observe] = windows[index : index + 1].cue[0].numpy()
    return clip.replace_streams({windows.body.cue_key: cue})


def load_window(run: Run, flags: Namespace, frames: int) -> tuple[Clip, Body]:
    """Return the window that the flags ask for, and the body with the key of its cue."""
    options = cli.get_read_options(flags)
    if not flags.input:
        windows = run.test_windows(flags.cue, flags.data, options)
        return get_window_clip(windows, select_example_window(windows), frames), windows.body
    if flags.cue and parse_cue(flags.cue)[0] in ("shuffled", "random"):
        raise InputError(f"--cue {flags.cue} works on a test window, and not with --input")
    clip, *others = run.record.read_clips(flags.input, options)
    if others:
        raise InputError(f"{flags.input}: holds {1 + len(others)} clips, but --input takes one")
    observe, body = run.settings.observe, run.body
    window = extract_window(replace(clip, protocol=body.protocol), observe, frames, flags.start)
    if body.cue_key and flags.cue == "none":
        missing = np.full((len(window), body.cue_dim), np.nan)
        return window.replace_streams({body.cue_key: missing}), body
    if clip.kind == "output":
        return window, body  # an earlier forecast has no cue in its future
    body = run.select_cue([clip], flags.cue or "real")
    if body.cue_key and not window[:observe].has_values(body.cue_key):
        raise InputError(
            f"{flags.input}: the observed frames have no {body.cue_label}; "
            "choose another --start, or --cue none"
        )
    return window, body


# Known values to inpaint around -------------------------------------------------------------------


def parse_joints(text: str, body: Body) -> list[int]:
    names = [name.lower() for name in body.names or ()]
    indices = []
    for word in map(str.strip, text.lower().split(",")):
        if word in names:
            indices.append(names.index(word))
        elif word.isdecimal() and int(word) < body.joints:
            indices.append(int(word))
        else:
            choices = ", ".join(names) or f"0 to {body.joints - 1}"
            raise InputError(f"--keep-joints: there is no joint {word!r}, only {choices}")
    return indices


def select_known(truth: ndarray, frames: int, flags: Namespace, body: Body) -> ndarray | None:
    """(frames, J, C): the truth in the last --keep-last frames and at --keep-joints, else NaN."""
    if flags.keep_last is None and flags.keep_joints is None:
        return None
    joints = [] if flags.keep_joints is None else parse_joints(flags.keep_joints, body)
    if (flags.keep_last or 0) > frames:
        raise InputError(f"--keep-last {flags.keep_last}: only {frames} frames are forecast")
    if len(truth) < frames:
        raise InputError(
            f"to keep a part of {frames} frames, the recording must hold them, but only "
            f"{len(truth)} follow this window; choose another with --input and --start"
        )
    known = np.full_like(truth, np.nan)
    known[:, joints] = truth[:, joints]
    if flags.keep_last:
        known[-flags.keep_last :] = truth[-flags.keep_last :]
    return known


# Writing the forecast -----------------------------------------------------------------------------


def get_body_arrays(body: Body) -> dict[str, Any]:
    return dict(
        fps=body.fps,
        joints=body.names,
        parents=body.parents,
        protocol=body.protocol,
        aspect=body.aspect,
    )


def write_arrays(path: Path, signature: bytes, arrays: dict[str, Any]) -> None:
    with open_output(path, signature, (".npz",)) as temporary, temporary.open("wb") as file:
        np.savez(file, **{key: value for key, value in arrays.items() if value is not None})


def write_forecast(
    run: Run,
    window: Clip,
    body: Body,
    sampling: Sampling,
    path: Path,
    frames: int | None = None,
    known: ndarray | None = None,
    **drawing_options: Any,
) -> None:
    """Forecast from the window's first H frames. Any further frames are drawn as the truth."""
    observe, key = run.settings.observe, body.cue_key
    past, truth = window.pose[:observe], window.pose[observe:]
    cue = window.get_streams()[key][:observe] if key else np.zeros((observe, 0), np.float32)
    inputs = torch.tensor(past)[None], torch.tensor(cue)[None]
    futures = run.predict_frames(*inputs, sampling, known, frames)[0].numpy()  # (K, frames, J, C)
    if path.suffix.lower() == ".npz":
        arrays = get_body_arrays(body) | {"past": past, "futures": futures, "known": known}
        write_arrays(path, FORECAST_SIGNATURE, arrays | ({key: cue} if key else {}))
        return
    from support.plotting import draw_forecast  # matplotlib takes half a second to import

    options = run.get_drawing_options() | drawing_options
    if body.cue_geometry:  # a point is drawn as its direction from the root
        options["gaze"] = cue - past[:, 0] * (body.cue_geometry == "point")
        options["gaze_label"] = body.cue_label
    if window.visibility is not None:
        options["visibility"] = window.visibility[observe - 1]
    draw_forecast(path, past, futures, truth if len(truth) else None, known=known, **options)


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("run", help="a directory that train.py wrote")
    add("--input", help="a recording, or a saved forecast (default: one of the run's test windows)")
    add("--start", type=cli.parse_index, help="the first frame to observe, from 0")
    add("--cue", help="swap in none, shuffled, random or an array's key")
    add("--out", type=Path, help="a .gif, .png, .pdf, .svg or .npz (default: RUN/forecast.gif)")
    parse_frames = cli.make_number_parser(int, 1, MAX_FRAMES)
    add("--frames", type=parse_frames, help="so many, by rollout (default: the horizon)")
    add("--keep-last", type=cli.parse_count, metavar="N", help="inpaint up to the last N frames")
    add("--keep-joints", metavar="A,B", help="inpaint around these joints' recorded values")
    add("--side", action="store_true", help="look from the side, level with the floor")
    cli.add_flags(parser, Sampling)
    add_run_flags(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    flags = make_parser().parse_args(argv)
    if flags.start is not None and not flags.input:
        raise InputError("--start counts the frames of a file; name one with --input")
    if flags.input and flags.data:
        raise InputError("--input names a recording, and --data a test split; give only one")
    run = load(flags.run, flags.device)
    sampling = Sampling(**cli.get_explicit_flags(flags, Sampling))
    if flags.cue not in (None, "none") and not run.body.cue_key:
        raise InputError(f"--cue {flags.cue}: {flags.run} was trained without a cue")
    path = flags.out or get_run_directory(flags.run) / "forecast.gif"
    signature = FORECAST_SIGNATURE if path.suffix.lower() == ".npz" else PICTURE_SIGNATURE
    check_command_output(path, signature, (*PICTURE_SUFFIXES, ".npz"), [flags.input, flags.data])

    frames = flags.frames or run.settings.horizon
    observe = run.settings.observe
    window, body = load_window(run, flags, frames)
    known = select_known(window.pose[observe:], frames, flags, body)
    title = run.get_title(flags.input or flags.data)
    write_forecast(run, window, body, sampling, path, frames, known, title=title, side=flags.side)
    control = "real" if flags.input else parse_cue(flags.cue or run.settings.cue)[0]
    has_cue = body.cue_key and window[:observe].has_values(body.cue_key)
    cue = f"and {control} {body.cue_label}".replace(" real ", " ", 1) if has_cue else "alone"
    print(f"wrote {path}, from the pose {cue}", *run.get_warnings().values(), sep="; ")


if __name__ == "__main__":
    cli.run_command(main)
