"""The figures of the two papers, and some that they do not have: python -m experiments.figures ...

    samples RUN [RUN ...]      context, truth and ten samples, a row for each run
    paths RUN [RUN ...]        the samples' paths, in a top view
    gaze RUN RUN [RUN]         one typical window, forecast with and without the cue
    affect RUN [RUN RUN]       one past with real, shuffled and random affect
    denoising RUN              the reverse diffusion process, from noise to motion
    completion RUN [RUN]       inpainting: by Eq. 8 in a paper-recipe run, else by least squares
    attention RUN              the spatial and temporal attention maps
    dct RUN                    a motion from 1, 3, 10 and all DCT coefficients
    diagrams --out DIRECTORY   a diagram of each model; it needs no run

The others write NAME.png into the first run. --out takes .png, .pdf, .svg and, for all but
attention, an animated .gif.
"""

# ruff: noqa: E501  (a row of a diagram's table is one line)

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

from argparse import Namespace
from pathlib import Path

from datasets import corrupt_cue
from diffusion import GazeMoDiff
from evaluate import load_runs
from experiments import figure_plots, figure_windows
from experiments.figure_layout import Case, Page, draw_diagram
from sample import select_example_window
from sources.files import PICTURE_SIGNATURE, PICTURE_SUFFIXES, InputError
from support import cli
from support.checkpoints import check_command_output, get_run_directory
from support.forecasters import Sampling
from support.rendering import save_animation, save_figure
from support.runs import Run, add_run_flags

# Each figure's fewest and most runs, and what a run must be trained with.
SAMPLER, DIFFUSION = "a model that samples", "--model gazemodiff or humanmac"
FIGURES = {
    "samples": (1, 8, {SAMPLER}),
    "paths": (1, 8, {SAMPLER, "3D poses"}),
    "gaze": (2, 3, {"3D poses"}),
    "affect": (1, 3, {"--model gat", "a cue"}),
    "denoising": (1, 1, {DIFFUSION}),
    "completion": (1, 2, {DIFFUSION}),
    "attention": (1, 1, {"--model gazemodiff"}),
    "dct": (1, 1, set()),
}

# key | column, row, height | file | step | its code | output shape | arrows to | section heading
GAZEMODIFF = """
past      | 0 0 1   |            | Observed poses           |                   | (B, H, J, C)     | pose_dct      | Conditioning
pose_dct  | 1 0 1   | dct        | Pad, then DCT: Eq. 1     | pad_last_frame    | (B, L, J, C)     | pose          |
pose      | 2 0 1   | gat_fusion | Pose graph: Eq. 3, 4     | GraphNetwork      | (B, L, J, C)     | fusion        |
gaze      | 0 1 1   |            | Observed gaze            |                   | (B, H, 3)        | gaze_dct      |
gaze_dct  | 1 1 1   | dct        | Pad, then DCT: Eq. 1     | pad_last_frame    | (B, L, 1, 3)     | node          |
node      | 2 1 1   | gat_fusion | Gaze as one node         | GazeEncoder       | (B, L, 1, C)     | fusion        |
fusion    | 3 0 2   | gat_fusion | Fusion: attention / over coefficients, / then nodes: Eq. 3, 4 | GazePoseFusion GraphAttention | (B, L, J + 1, C) | denoiser |
window    | 0 2.3 1 |            | Past and future          |                   | (B, T, J, C)     | dct           | Training: Alg. 1
dct       | 1 2.3 1 | dct        | DCT: Eq. 1               | dct               | (B, L, J, C)     | noisy         |
noisy     | 2 2.3 1 | diffusion  | Add noise: Eq. 9         | sample_noisy      | (B, K, L, J, C)  | denoiser loss |
loss      | 2 3.3 1 | diffusion  | Noise-prediction loss    | GazeMoDiff.loss   | a scalar         |               |
denoiser  | 3 2.3 3 | diffusion  | Predict the noise: / self-attention and / cross-attention, / Eq. 5, 6; FiLM by / the timestep t, Eq. 7 | Denoiser EfficientAttention FiLM | (B, K, L, J, C) | loss x0 |
noise     | 0 4.3 1 | diffusion  | Initial noise            | GazeMoDiff.forecast | (B, K, L, J, C) | state        | Sampling: Alg. 2
state     | 1 4.3 1 |            | DCT coefficients / at timestep t |           | (B, K, L, J, C)  | denoiser      |
x0        | 3 5.3 1 | diffusion  | x0-prediction            | guess_clean       | (B, K, L, J, C)  | step          |
step      | 2 5.3 1 | diffusion  | DDIM step: Eq. 10        | step_down         | (B, K, L, J, C)  | mask          |
mask      | 1 5.3 1 | diffusion  | Inpainting: Eq. 8        | denoise           | (B, K, L, J, C)  | state future  |
future    | 0 5.3 1 | dct        | At t = 0, iDCT: Eq. 2    | idct              | (B, K, T, J, C)  |               |
"""
GATED_AFFECT = """
past    | 0 0 1 |              | Observed poses      |                 | (B, H, J, C) | p       | Gated fusion
p       | 1 0 1 | gated_affect | Embed as p: Eq. 1   | embed_pose      | (B, H, D)    | g z     |
affect  | 0 2 1 |              | Observed affect     |                 | (B, H, A)    | a       |
a       | 1 2 1 | gated_affect | Embed as a: Eq. 2   | embed_affect    | (B, H, D)    | g z     |
g       | 1 1 1 | gated_affect | The gate g: Eq. 3   | gate            | (B, H, 1)    | z       |
z       | 2 0 3 | gated_affect | Interpolate: Eq. 4 / z = (1 - g) p + g a | fuse_embeddings | (B, H, D) | encoder |
encoder | 3 0 1 | gated_affect | Transformer: Eq. 5  | encoder         | (B, H, D)    | head    | Forecast
head    | 3 1 1 | gated_affect | Last token: Eq. 5   | head            | (B, F, J, C) | loss    |
loss    | 3 2 1 | gated_affect | Mean squared error  | loss            | a scalar     |         |
"""
DIAGRAMS = {
    "diagram-gazemodiff.png": (
        "GazeMoDiff: --model gazemodiff --recipe paper",
        GAZEMODIFF,
        "B batch, K samples, H observed frames, T all frames, L DCT coefficients, J joints, C coordinates.\n"
        "The default recipe overrides loss and forecast, in beyond/residual_diffusion.py.",
    ),
    "diagram-gated-affect.png": (
        "The Gated Affect Transformer: --model gat --recipe paper",
        GATED_AFFECT,
        "B batch, H observed frames, F future frames, J joints, C coordinates, A cue width, D width.\n"
        "The default recipe rescales the inputs and outputs and has its own loss, in beyond/residual_affect.py.",
    ),
}


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, "python -m experiments.figures")
    add = parser.add_argument
    add("name", choices=[*FIGURES, "diagrams"])
    add("runs", nargs="*", help="directories that train.py wrote")
    add("--out", type=Path, help="the file to write (default: NAME.png in the first run)")
    add("--window", type=cli.parse_index, nargs="+", help="a test window's index (paths: three)")
    cli.add_flags(parser, Sampling, "sample_steps", "seed")
    add_run_flags(parser)
    return parser


def check_run(name: str, run: Run, figure: str) -> None:
    """If `figure` cannot show `run`, name the figures that can."""
    network = run.model.network
    features = {
        SAMPLER: run.model.is_stochastic,
        DIFFUSION: isinstance(network, GazeMoDiff),
        "--model gazemodiff": getattr(network, "has_cross_attention", False),
        "--model gat": hasattr(network, "gate"),
        "a cue": run.body.cue_key,
        "3D poses": run.body.coordinates == 3,
    }
    available = set(filter(features.get, features))
    if missing := FIGURES[figure][2] - available:
        possible = ", ".join(key for key, (*_, needed) in FIGURES.items() if needed <= available)
        raise InputError(
            f"{name}: {figure} needs a run trained with {min(missing)}; "
            f"for this {run.settings.model} run, try {possible}"
        )


def select_windows(figure: str, runs: list[Run], windows: list) -> list[int]:
    match figure:
        case "paths":
            return figure_windows.left_ahead_right(windows[0])
        case "completion":
            return figure_windows.left_ahead_right(windows[0])[2:]
        case "affect":
            return figure_windows.burst_then_gesture(windows[0])
        case "gaze":
            return figure_windows.select_median_gain(runs, windows)
    return [select_example_window(windows[0])]


def load_page(flags: Namespace, is_animated: bool) -> Page:
    """Load a case for each run and window. A single run's affect gets one for each control."""
    swaps_cue = flags.name == "affect" and len(flags.runs) == 1
    runs, tests = load_runs(flags.runs, flags, "real" if swaps_cue else None)
    notes = set()
    for name, run in runs.items():
        check_run(name, run, flags.name)
        notes.add(f"{run.describe_data(flags.data)}, {run.unfinished}".rstrip(", "))
        for warning in run.get_warnings().values():
            print(f"{name}: {warning}")
    rule = "Window: chosen with --window." if flags.window else figure_windows.MEDIAN_GAIN_RULE
    indices = flags.window or select_windows(flags.name, [*runs.values()], [*tests.values()])
    last = len(tests[name]) - 1
    if max(indices) > last:
        raise InputError(f"--window: the test windows are numbered 0 to {last}")
    print(f"of the test windows 0 to {last:,}, drawing --window", *indices)

    sampling = Sampling(**cli.get_explicit_flags(flags, Sampling))
    cases = []
    for name, run in runs.items():
        label = get_run_directory(name).resolve().name
        for control in ("real", "shuffled", "random") if swaps_cue else ("real",):
            windows = corrupt_cue(tests[name], control, sampling.seed)
            cases += [Case(label, run, windows, index, sampling) for index in indices]
    return Page(cases, "; ".join(sorted(notes)), is_animated, rule)


def main(argv: list[str] | None = None) -> Page | None:
    flags = make_parser().parse_intermixed_args(argv)
    name, path = flags.name, flags.out
    if name == "diagrams":
        if flags.runs or (path and path.suffix.lower() in PICTURE_SUFFIXES):
            raise InputError("diagrams takes no run, and its --out is a directory")
        for file_name, diagram in DIAGRAMS.items():
            file = Path(path or "", file_name)
            save_figure(file, draw_diagram(*diagram))
            print("wrote", file)
        return None

    fewest, most, _ = FIGURES[name]
    count = len(set(flags.runs))
    if not fewest <= count <= most:
        expected = f"{fewest} to {most} runs" if most > 1 else "one run"
        raise InputError(f"{name} takes {expected}, not {count}; train.py writes a run")
    if len(flags.window or []) > (3 if name == "paths" else 1):
        raise InputError("--window takes one index, or up to three for paths")
    path = path or get_run_directory(flags.runs[0]) / f"{name}.png"
    suffixes = (".png", ".pdf", ".svg") if name == "attention" else PICTURE_SUFFIXES
    check_command_output(path, PICTURE_SIGNATURE, suffixes, [flags.data])

    page = load_page(flags, path.suffix.lower() == ".gif")
    getattr(figure_plots, f"draw_{name}")(page)
    if page.is_animated:
        save_animation(path, page.figure, page.frame_count, page.case.fps)
    else:
        save_figure(path, page.figure)
    print("wrote", path)
    return page


if __name__ == "__main__":
    cli.run_command(main)
