"""GazeMoDiff's user study (supplement 1.7): whose forecasts look more realistic and more precise?

    python -m experiments.user_study make runs/gazemodiff-60 runs/humanmac-60 --out study
    python -m experiments.user_study tally study --csv votes.csv

`make` writes study.html, which works offline and is all that participants get, and key.json, which
says which row was which run. Keep the key to yourself; `tally` needs it.
"""

import support  # noqa: F401  isort: skip  (before torch: see support/__init__.py)

import hashlib
import json
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from evaluate import load_runs
from sample import get_window_clip
from sources.clip import Clip
from sources.files import InputError, check_output, read_text, write_atomically
from sources.loading import is_marked_simulated
from support import cli, rendering, reporting
from support.checkpoints import get_run_directory
from support.forecasters import Sampling
from support.plotting import AZIMUTH_OFFSET
from support.runs import add_run_flags

CRITERIA = ("realism", "precision")
SAMPLE_COUNT = 10  # forecasts in a row
PANEL_WIDTH = 1000  # of one animation, in the integer coordinates that the page stores


# Making the page ----------------------------------------------------------------------------------


def sample_row_orders(sequence_count: int, method_count: int, rng: np.random.Generator) -> ndarray:
    """Return the method in each row, (sequences, methods), as shuffled Latin squares.

    All participants get the same page, so each method must be in each row equally often: otherwise
    a bias towards the top row would be read as a preference for a method.
    """
    blocks = [rng.permutation(method_count) for _ in range(0, sequence_count, method_count)]
    orders = [np.roll(block, shift) for block in blocks for shift in range(method_count)]
    return rng.permutation(orders[:sequence_count])


def build_question(window: Clip, observe: int, rows: ndarray, aspect: float | None) -> dict:
    """Project a window and its forecasts (rows, K, F, J, C). The truth alone sets the camera."""
    pose = window.pose
    last_pose = window.pose[observe - 1]
    visibility = None if window.visibility is None else window.visibility[observe - 1]
    skeleton = rendering.Skeleton(last_pose, window.parents, visibility)
    is_visible = skeleton.is_visible
    dots = np.flatnonzero(skeleton.is_visible).tolist()
    if pose.shape[2] == 3:  # x to the right, y away, z up from the floor; the page follows the root
        camera = rendering.Camera(pose, rendering.compute_heading(pose) + AZIMUTH_OFFSET)
        cos, sin, _ = camera.basis[:, 0]
        axes = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        origin = camera.project_to_floor(last_pose[0])
        radius = abs(pose - pose[:, :1])[..., :2].max()
        width = max(1.05 * (pose[..., 2].max() - camera.floor), 2.2 * radius)
        dots = skeleton.head[:1] if skeleton.head_radius else dots
    else:
        points = pose[:, dots or slice(None)]  # the visible joints, if there are any
        low, high = points.min((0, 1)), points.max((0, 1))
        origin = (low + high) / 2
        axes = np.diag([aspect or 1, 1])
        width = 1.3 * ((high - low) @ axes).max() or 1
    motions = {"context": pose[:observe], "truth": pose[observe:], "rows": rows}
    return {
        name: np.rint((poses - origin) @ axes * PANEL_WIDTH / width).astype(int).tolist()
        for name, poses in motions.items()
    } | {"bones": skeleton.bones[is_visible[skeleton.bones].all(1)].tolist(), "dots": dots}


def make_study(flags: Namespace) -> None:
    if len({get_run_directory(name).resolve() for name in flags.runs}) < max(2, len(flags.runs)):
        raise InputError("a study compares runs: name at least two, and each only once")
    if flags.out.is_file() or any(flags.out.glob("*")):  # never replace a study's key
        raise InputError(f"{flags.out}: exists and is not an empty directory; choose another --out")
    runs, test_windows = load_runs(flags.runs, flags)
    windows = test_windows[flags.runs[0]]
    rng = np.random.default_rng(flags.seed)
    if len(windows) < flags.sequences:
        raise InputError(f"there are only {len(windows)} test windows; ask for fewer --sequences")
    indices = rng.choice(len(windows), flags.sequences, replace=False).tolist()
    orders = sample_row_orders(flags.sequences, len(runs), rng)
    forecasts = []
    for name, run in runs.items():
        if run.unfinished:
            raise InputError(f"{name}: is not a finished run; train.py --resume finishes one")
        for warning in run.get_warnings().values():
            print(f"{name}: {warning}")
        past, cue, _ = test_windows[name][indices]
        futures = run.predict_frames(past, cue, Sampling(SAMPLE_COUNT, seed=flags.seed))
        forecasts.append(futures.expand(-1, SAMPLE_COUNT, -1, -1, -1))  # K is 1 if deterministic
        data = flags.data or run.settings.data
        data_name = run.describe_data(flags.data)
    questions = []
    for index, rows, order in zip(indices, np.stack(forecasts, axis=1), orders):
        window = get_window_clip(windows, index, windows.horizon)
        questions.append(build_question(window, windows.observe, rows[order], windows.body.aspect))

    methods = [f"{name} ({test_windows[name].cue_label})" for name in runs]
    key = dict(methods=methods, data=data_name, windows=indices, rows=orders.tolist())
    key["study"] = hashlib.sha256(json.dumps([key, questions]).encode()).hexdigest()[:16]
    # Apart from that hash, the page gets numbers only: no name of a run, a model or a subject.
    content = dict(
        study=key["study"],
        questions=questions,
        fps=windows.body.fps,
        panel=PANEL_WIDTH,
        tilt=rendering.ELEVATION,
        simulated=is_marked_simulated(data),
    )
    page = read_text(Path(__file__).with_suffix(".html"))
    page = page.replace("{{study}}", json.dumps(content, separators=(",", ":")))
    with write_atomically(flags.out) as temporary:  # both files or neither
        temporary.mkdir()
        (temporary / "study.html").write_bytes(page.encode())
        (temporary / "key.json").write_text(json.dumps(key))
    print(
        f"wrote {flags.out}: give participants study.html ({len(page) / 1e6:.1f} MB)\n"
        "keep key.json from them, and put their answers beside it"
    )


# Tallying the answers -----------------------------------------------------------------------------


def compute_sign_flip_p(differences: list[int]) -> float:
    """The exact two-sided p of each participant's votes for one method minus those for another.

    The unit is a participant, as one person's answers are correlated. Under the null hypothesis a
    difference of +3 is as likely as -3, so p is the fraction of all choices of signs whose sum is
    at least as far from zero as the observed one.
    """
    counts = Counter([0])  # of the sign choices that give each sum
    for difference in differences:
        previous = counts
        counts = Counter()
        for total, sign in product(previous, (1, -1)):
            counts[total + sign * difference] += previous[total]
    observed = abs(sum(differences))
    return sum(counts[total] for total in counts if abs(total) >= observed) / counts.total()


def apply_holm_correction(p_values: list[float]) -> ndarray:
    """Of n tests, multiply the smallest p by n, the next by n - 1, and so on, keeping the order."""
    corrected = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return corrected.clip(max=1)[np.argsort(np.argsort(p_values))]


def read_json(path: Path) -> Any:
    """Return None for invalid JSON, which matches no caller's pattern."""
    text = read_text(path)
    with suppress(ValueError, RecursionError):
        return json.loads(text)


def read_key(path: Path) -> dict[str, Any]:
    match key := read_json(path) if path.is_file() else {}:
        case {"study": _, "data": _, "methods": [_, _, *_], "rows": [_, *_]}:
            with suppress(TypeError):  # raised by a row that is not a list of integers
                if all(sorted(row) == [*range(len(key["methods"]))] for row in key["rows"]):
                    return key
    raise InputError(f"{path}: missing, damaged or not a study's key; name the key with --key")


def read_votes(paths: list[Path], key: dict[str, Any]) -> dict[str, ndarray]:
    """Return each participant's votes, (criteria, methods). Identical downloads count once."""
    votes = {}
    first_files = dict[tuple, tuple]()
    for path in paths:
        match read_json(path):
            case {
                "study": study,
                "participant": str(name),
                "sitting": str(session),
                "answers": [*answers],
            }:
                normalized_name = " ".join(name.casefold().split())
            case _:
                raise InputError(f"{path}: damaged, or not a file that the study's page saved")
        if study != key["study"] or len(answers) != len(key["rows"]):
            raise InputError(f"{path}: belongs to another study; leave it out, or pass its --key")
        content = session, normalized_name, answers
        for kind, value in ("session", session), ("name", normalized_name):
            first_path, first_content = first_files.setdefault((kind, value), (path, content))
            if first_content != content:
                raise InputError(f"{path}: differs from {first_path}, of the same {kind}; keep one")
        if first_path != path:
            continue
        votes[name] = np.zeros((len(CRITERIA), len(key["methods"])), int)
        for sequence, (answer, order) in enumerate(zip(answers, key["rows"]), 1):
            for index, criterion in enumerate(CRITERIA):
                row = isinstance(answer, dict) and answer.get(criterion)  # counted from 1
                if type(row) is not int or not 1 <= row <= len(order):
                    raise InputError(f"{path}: sequence {sequence} lacks a row for {criterion}")
                votes[name][index, order[row - 1]] += 1
    return votes


def tally_votes(flags: Namespace) -> None:
    if flags.csv:
        check_output(flags.csv, reporting.get_csv_signature("participant"), (".csv",))
    source = flags.files[0]
    key_path = flags.key or (source if source.is_dir() else source.parent) / "key.json"
    key = read_key(key_path)
    paths = [
        path
        for source in flags.files
        for path in (sorted(source.glob("[!.]*.json")) if source.is_dir() else [source])
        if path.resolve() != key_path.resolve()
    ]
    votes_by_name = read_votes(paths, key)
    if not votes_by_name:
        raise InputError(f"{source}: holds no answers; put the participants' files beside the key")
    methods = key["methods"]
    votes = np.array([*votes_by_name.values()])  # (N, criteria, methods)
    print(f"{key['data']}; participants: {len(votes)}; sequences: {len(key['rows'])}")
    for method, shares in zip(methods, votes.mean(0).T / len(key["rows"])):
        print(f"{method}: {shares[0]:.1%} of the votes for realism, {shares[1]:.1%} for precision")

    tests = [*product(range(len(CRITERIA)), combinations(range(len(methods)), 2))]
    differences = [votes[:, index, a] - votes[:, index, b] for index, (a, b) in tests]
    p_values = [compute_sign_flip_p(difference.tolist()) for difference in differences]
    print("\nExact two-sided sign-flip tests over participants, with Holm's correction:")
    for (index, (a, b)), difference, p, corrected in zip(
        tests, differences, p_values, apply_holm_correction(p_values)
    ):
        verdict = f"{methods[a if difference.sum() > 0 else b]} is preferred"
        print(
            f"{CRITERIA[index]}: {sum(difference > 0)} for {methods[a]}, "
            f"{sum(difference < 0)} for {methods[b]}\n  p = {p:.3g}, corrected {corrected:.3g}:",
            verdict if corrected < 1 - reporting.CONFIDENCE else reporting.CANNOT_TELL,
        )
    if flags.csv:
        rows = [
            dict(zip(("data", "participant", "method", *CRITERIA), (key["data"], name, *row)))
            for name, counts in votes_by_name.items()
            for row in zip(methods, *counts.tolist())
        ]
        reporting.write_csv(flags.csv, rows)
        print("wrote", flags.csv)


def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__, "python -m experiments.user_study")
    commands = parser.add_subparsers(required=True, dest="command")
    make_parser = commands.add_parser("make", description=None, help="write the page and its key")
    add = make_parser.add_argument
    add("runs", nargs="+", help="two or more directories that train.py wrote")
    add("--out", type=Path, required=True, help="a new directory")
    add("--sequences", type=cli.parse_count, default=18, help="the paper has 18")
    add("--seed", type=cli.make_number_parser(int, 0, cli.MAX_SEED), default=0)
    add_run_flags(make_parser)
    add = commands.add_parser("tally", description=None, help="count the answers").add_argument
    add("files", nargs="+", type=Path, help="the participants' files, or a directory of them")
    add("--key", type=Path, help="default: the key.json beside the first file")
    add("--csv", type=Path, help="write each participant's votes here")
    flags = parser.parse_args(argv)
    (make_study if flags.command == "make" else tally_votes)(flags)


if __name__ == "__main__":
    cli.run_command(main)
