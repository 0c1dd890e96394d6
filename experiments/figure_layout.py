"""The layouts of the figures: a grid of panels that show one test window, and a block diagram.

Axes: K samples, H observed frames, F future frames, T = H + F, J joints, C coordinates.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy import ndarray

from datasets import Windows
from support.forecasters import Sampling
from support.plotting import Scene
from support.rendering import BACKGROUND, MUTED, Camera, Panel, add_legend, create_figure
from support.runs import Run


def remove_travel(poses: ndarray) -> ndarray:
    """Subtract the root's horizontal position from 3D poses (..., J, C), as on a treadmill."""
    return poses - poses[..., :1, :] * [1, 1, 0] if poses.shape[-1] == 3 else poses


class Case(Scene):
    """The scene of one test window, with the run that forecasts it."""

    def __init__(self, name: str, run: Run, windows: Windows, index: int, sampling: Sampling):
        self.run = run
        self.windows = windows
        self.sampling = sampling
        self.body = body = windows.body
        self.batch = windows[index : index + 1]
        past, self.cue, self.truth = (tensor[0].numpy() for tensor in self.batch)
        self.options: dict = dict(parents=body.parents, fps=body.fps, aspect=body.aspect)
        options: dict = self.options | {"gaze_label": body.cue_label}
        if windows.visibility is not None:  # a joint counts if it is visible in any frame
            frames = windows.visibility[windows.starts[index] :][: len(past) + len(self.truth)]
            options["visibility"] = frames.nan_to_num(1).amax(0).numpy()
        if body.cue_geometry:  # the ray to a point is its direction from the root
            options["gaze"] = self.cue - past[:, 0] * (body.cue_geometry == "point")
        super().__init__(past, self.truth[None], self.truth, **options)
        self.motion = self.motions[0]  # (T, J, C)
        self.joint_names = body.names or [f"joint {joint}" for joint in range(body.joints)]
        self.heading = f"{run.settings.model} with {windows.cue_label} ({name})"
        self.unit = "m" if self.camera.is_3d else "image units"

        # The traced coordinate is the visible one that varies most in the true future.
        deviation = remove_travel(self.truth).std(0) * self.skeleton.is_visible[:, None]  # (J, C)
        self.joint, self.axis = divmod(int(deviation.argmax()), body.coordinates)

    def forecast(
        self, samples: int, known: Any = None, frames: Any = None, **flags: Any
    ) -> ndarray:
        """Return the observed frames followed by each sampled future: (K, T, J, C)."""
        sampling = replace(self.sampling, samples=samples, **flags)
        futures = self.run.predict_frames(*self.batch[:2], sampling, known, frames)[0]
        return np.array([np.vstack([self.past, future]) for future in futures])

    def describe_errors(self, motions: ndarray) -> str:
        """Format the mean errors of motions (..., T, J, C) over joints and samples."""
        error = np.linalg.norm(motions - self.motion, axis=-1)[..., self.now + 1 :, :]
        return f"MPJPE {error.mean():.3f}   FDE {error[..., -1, :].mean():.3f}"

    def fit_pose_camera(self) -> Camera:
        """Frame the body without its travel, facing right and a little towards the viewer."""
        if not self.camera.is_3d:
            return self.camera
        x, y, _ = np.subtract(*self.past[-1, list(self.body.hip_pair)])
        return Camera(remove_travel(self.motion), np.arctan2(y, x) - 1, 0.2)

    def extract_trace(self, motions: ndarray) -> ndarray:
        """Return the time in seconds and the traced coordinate of motions (..., T, J, C)."""
        values = remove_travel(motions)[..., self.joint, self.axis]  # (..., T)
        time = (np.arange(values.shape[-1]) - self.now) / self.fps
        return np.stack(np.broadcast_arrays(time, values), -1)  # (..., T, 2)


class Page:
    """A figure with a grid of panels, whose rows are about `heights` inches tall."""

    def __init__(self, cases: list[Case], data: str, is_animated: bool, window_rule: str) -> None:
        self.cases = cases
        self.case = cases[0]
        self.data = data
        self.is_animated = is_animated
        self.window_rule = window_rule
        self.frame_count = len(self.case.motion)
        self.still_frames: dict = {}  # of those panels that show a frame of their own
        self.timeline: Any = self.case  # the Scene whose time axis is drawn below an animation

    def create_grid(self, title: str, heights: list[float], columns: int) -> None:
        heights = heights + [0.1] * self.is_animated  # a timeline
        height = 1.2 + sum(heights) + 0.5 * len(heights)
        dpi = 100 if self.is_animated else 125
        self.figure = create_figure(f"{title}: {self.data}", height, dpi)
        self.grid = self.figure.add_gridspec(len(heights), columns, height_ratios=heights)

    def add_panel(self, row: Any, column: Any, heading: str = "", **options: Any) -> Panel:
        """Add a shaded panel. Only the first column keeps its y axis."""
        panel = Panel(self.figure, self.grid[row, column], **{"facecolor": BACKGROUND} | options)
        panel.set_title(heading, loc="left", size=10, weight="bold")
        panel.yaxis.set_visible(column == 0)
        panel.xaxis.label.set_fontsize(9)
        return panel

    def add_trace_panel(self, row: int, column: int, motions: ndarray) -> Panel:
        """Add a panel for the traced coordinate, whose limits contain `motions` and the truth."""
        case = self.case
        label = f"{case.joint_names[case.joint]}\n{'xyz'[case.axis]} ({case.unit})"
        panel = self.add_panel(row, column, xlabel="time (s)", ylabel=label, xmargin=0, ymargin=0.1)
        panel.update_datalim(np.vstack([*map(case.extract_trace, [*motions, case.motion])]))
        panel.yaxis.set_inverted(case.axis == 1 and not case.camera.is_3d)  # an image's y is down
        return panel

    def add_annotations(self, caption: str, still_frame: int = 0, note: str = "") -> None:
        """Add the legend and the caption. `still_frame` is the frame that a still shows."""
        add_legend(self.figure, note)
        self.figure.supxlabel(caption, x=0.025, ha="left", size=9, color=MUTED)
        if self.is_animated and self.timeline:
            self.timeline.draw_timeline(Panel(self.figure, self.grid[-1, :]))
        for panel in self.figure.findobj(Panel):
            panel.set_frame(self.still_frames.get(panel, still_frame))


# Block diagrams -----------------------------------------------------------------------------------

FILE_COLORS = {
    "dct": "#fbe3b8",
    "gat_fusion": "#c4ebdc",
    "diffusion": "#c9e3f6",
    "gated_affect": "#ead7f0",
}


def draw_diagram(title: str, table: str, caption: str) -> Figure:
    """Draw a box for each row of `table`, in the colour of the file that holds its code."""
    rows = [re.split(r" *\| *", line) for line in table.strip().splitlines()]
    corners = {}  # in cells; the gaps between the boxes are for the arrows
    for key, cell, *_ in rows:
        x, y, height = map(float, cell.split())
        corners[key] = np.array([(x + 0.055, y + 0.12), (x + 0.945, y + height - 0.12)])
    bottom = y + height  # of the last row
    figure = create_figure(title, bottom + 1.2, 200)
    panel = Panel(figure, 111, xlim=(0.04, 3.96), ylim=(bottom, -0.2), xticks=[], yticks=[])
    panel.set_xlabel(caption, loc="left", color=MUTED, size=9)
    for key, _, file, step, code, shape, targets, section in rows:
        low, high = corners[key]
        color = FILE_COLORS.get(file, BACKGROUND)
        label = file and f"{file}.py"
        panel.fill_between(corners[key][:, 0], low[1], high[1], color=color, label=label)
        panel.annotate(section, low - (0, 0.07), style="italic")
        lines: list = [(line, {"weight": "bold"}) for line in step.split(" / ")]
        lines += [(name, {"family": "monospace"}) for name in code.split()] + [(shape, {})]
        for index, (line, style) in enumerate(lines):
            position = (low + high) / 2 + (0, 0.21 * (index - (len(lines) - 1) / 2))
            panel.annotate(line, position, **style, size=9, ha="center", va="center")
        for target in targets.split():  # an arrow joins the facing sides of two boxes
            other = corners[target]
            middle = (np.maximum(low, other[0]) + np.minimum(high, other[1])) / 2
            arrow = {"arrowstyle": "-|>", "color": "k", "shrinkA": 0, "shrinkB": 0}
            panel.annotate("", middle.clip(*other), middle.clip(low, high), arrowprops=arrow)
    add_legend(figure, "in each box: the step, its code, and its output shape")
    return figure
