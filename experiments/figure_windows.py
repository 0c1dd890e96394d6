"""The rules that select a figure's test windows. None selects by a model's best result.

Axes: N windows, H observed frames, J joints, C coordinates, A cue width.
"""

import torch
from torch import Tensor

from beyond.body_frame import BodyFrame
from datasets import Batch, Windows
from evaluate import compute_joint_errors
from sample import select_example_window
from support.forecasters import Sampling
from support.runs import Run

MAX_CANDIDATES = 2000  # windows that are searched
MAX_SCORED_CANDIDATES = 200  # the same, where each must be forecast
MIN_BURST = 10  # times the cue's median change from one frame to the next
MIN_MOTION_RATIO = 3  # of the future's motion to the past's

MEDIAN_GAIN_RULE = (
    "Window: of the test windows with a cue, take the half in which the root travels farthest, and "
    "of those\nthe one with the median difference in MPJPE between the first two runs."
)


def load_candidates(windows: Windows) -> tuple[Tensor, Batch]:
    """Return the indices of evenly spaced windows, and those windows in the body frame."""
    indices = torch.arange(0, len(windows), len(windows) // MAX_CANDIDATES + 1)
    past, cue, future = windows[indices]
    frame = BodyFrame(past, windows.body)
    return indices, Batch(frame.enter(past), frame.enter_cue(cue), frame.enter(future))


def burst_then_gesture(windows: Windows) -> list[int]:
    """Select a window by cue onset: a still body, a mid-observation cue peak, and then motion."""
    indices, (past, cue, future) = load_candidates(windows)
    observe = windows.observe
    rise = (cue - cue[:, : observe // 3 + 1].mean(1, keepdim=True)).amax(2)  # (N, H)
    burst, peak = rise.max(1)
    noise = cue.diff(dim=1, prepend=cue[:, :1]).abs().flatten(1).median(1).values
    before, after = ((x - past[:, -1:]).norm(dim=-1).mean(-1).amax(1) for x in (past, future))
    has_burst = (burst > MIN_BURST * noise) & (peak > observe / 3) & (peak < 0.8 * observe)
    is_eligible = has_burst & (after > MIN_MOTION_RATIO * before)
    if not is_eligible.any():
        print("no test window has a clear burst of the cue before a movement; showing another")
        return [select_example_window(windows)]
    order = indices[is_eligible][(after - 2 * before)[is_eligible].argsort()]
    return [int(order[len(order) * 19 // 20])]  # not the maximum, which is often a tracking error


def find_forward_sign(windows: Windows) -> int:
    """Return the sign of the body frame's y along which the bodies travel on average."""
    return 1 if load_candidates(windows)[1].future[:, -1, 0, 1].mean() > 0 else -1


def left_ahead_right(windows: Windows) -> list[int]:
    """Select windows by lateral displacement: a left turn, a straight walk and a right turn."""
    indices, batch = load_candidates(windows)
    travel = find_forward_sign(windows) * batch.future[:, -1, 0, :2]  # (N, 2)
    is_far = travel.norm(dim=1) >= 0.7 * travel.norm(dim=1).quantile(0.9)
    order = indices[is_far][travel[is_far, 0].argsort()]
    return [int(order[len(order) * percent // 100]) for percent in (10, 50, 90)]


def select_median_gain(runs: list[Run], windows: list[Windows]) -> list[int]:
    """Apply MEDIAN_GAIN_RULE, so that the window shows a typical effect of the cue."""
    count = len(windows[0])
    indices = torch.arange(0, count, count // MAX_SCORED_CANDIDATES + 1)
    errors = []
    lacks_cue = indices < 0  # (N,)
    for run, run_windows in zip(runs, windows):
        past, cue, truth = run_windows[indices]
        futures = run.predict_frames(past, cue, Sampling(samples=10))
        errors.append(compute_joint_errors(futures, truth)["mpjpe"])  # (N,)
        lacks_cue |= cue[:, -1].isnan().any(1)
    travel = (truth[:, -1, 0] - past[:, -1, 0]).norm(dim=1) * ~lacks_cue
    is_far = travel >= travel[~lacks_cue].median().nan_to_num()
    order = indices[is_far][(errors[0] - errors[1])[is_far].argsort()]
    return [int(order[len(order) // 2])]
