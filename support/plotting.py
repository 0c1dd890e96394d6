"""The pictures that the scripts write: a forecast, still or animated, and learning curves.

Axes: K samples, H observed frames, F future frames, T = H + F, J joints, C coordinates.
"""

import base64
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from sources.files import InputError
from sources.skeleton import normalize_vectors
from support.rendering import (
    BACKGROUND,
    ELEVATION,
    FORECAST,
    GAZE,
    GRID,
    KNOWN,
    OBSERVED,
    TRUTH,
    Camera,
    Panel,
    Skeleton,
    add_legend,
    compute_heading,
    create_figure,
    save_animation,
    save_figure,
)

MAX_BODIES = 10  # further samples are drawn only as paths
MAX_STATIC_FRAMES = 100  # in a longer forecast the camera follows the first sample
MAX_SPEED = 3  # metres a second; a sample that moves faster may leave the picture
MIN_TRAVEL = 0.3  # metres; a root that moves less gets no top view
AZIMUTH_OFFSET = 0.35  # radians; in an exact profile, a body's two sides occlude each other
LEGS = slice(25, 33)  # MediaPipe's joints


class Scene:
    """One past, its sampled futures and the true future, with a camera that frames them."""

    def __init__(
        self,
        past: ndarray,  # (H, J, C)
        futures: ndarray,  # (K, F, J, C)
        truth: ndarray | None = None,  # (F or fewer, J, C)
        *,
        parents: Sequence[int] | None = None,
        fps: float = 30,
        visibility: ndarray | None = None,  # (J,) in the last observed frame
        aspect: float | None = None,  # in 2D, the image's width / height
        gaze: ndarray | None = None,  # (H, 3)
        gaze_label: str = "gaze",  # the ray's name in the legend, such as "head direction"
        known: ndarray | None = None,  # (F, J, C), NaN where free
        side: bool = False,  # a level view, to judge the feet
    ) -> None:
        self.past, self.fps, self.gaze_label = past, fps, gaze_label
        self.now = len(past) - 1  # the last observed frame
        self.horizon = futures.shape[1]
        self.skeleton = skeleton = Skeleton(past[-1], parents, visibility)
        missing = np.nan * futures[0]
        truth = missing if truth is None else np.vstack([truth, missing])[: self.horizon]
        # (1 + K, T, J, C): the past, followed by the truth or by one sample
        self.motions = motions = np.array([np.vstack([past, x]) for x in (truth, *futures)])
        self.known = np.vstack([np.nan * past, missing if known is None else known])  # (T, J, C)
        self.known_frames = np.flatnonzero(np.isfinite(self.known).any((1, 2)))
        head = past[:, skeleton.head[0]]  # (H, C)
        self.rays = self.pan = None  # (H, 2, 3) with gaze; (T, 3) if the camera moves
        self.note = "\nfaint: not visible" * (not skeleton.is_visible.all())

        if past.shape[-1] == 2:
            if side:
                raise InputError("--side needs 3D poses, but these are 2D")
            # Frame the joints that are visible or enter the image, and the top of the head.
            is_framed = skeleton.is_visible | (abs(motions - 0.5) < 0.5).all(-1)  # (1 + K, T, J)
            if skeleton.is_mediapipe:  # static legs would halve the size of a gesture
                travel = np.nanmax(abs(motions - past[-1]), (0, 1, 3))  # (J,)
                is_framed[..., LEGS] &= travel[LEGS].max() >= 0.3 * travel.max()
            points = motions[is_framed].clip(-0.25, 1.25)
            self.camera = Camera(np.vstack([points, head - skeleton.head_radius]), aspect=aspect)
            self.note = "shaded: the image" + self.note
            return

        # Clip outlier samples, so that they neither shrink the rest nor lower the floor.
        recorded = np.vstack([motions[0], self.known])
        reach = MAX_SPEED * self.horizon / fps + 1
        low = np.nanmin(recorded, (0, 1))
        high = np.nanmax(recorded, (0, 1))
        points = motions.clip(low - (reach, reach, 0.05), high + (reach, reach, 1))  # noqa: RUF005
        self.points = points
        is_long = self.horizon > MAX_STATIC_FRAMES
        # The route runs across the page, even if the samples scatter in another direction.
        route = motions[int(is_long or np.isnan(truth).all())]
        if is_long:
            self.pan = (route[:, 0] - past[-1, 0]) * [1, 1, 0]
            points = (points - self.pan[:, None]).clip(low - 2, high + 2)
        if gaze is not None:
            self.rays = np.stack([head, head + 0.9 * normalize_vectors(gaze)], 1)  # (H, 2, 3)
            points = np.vstack([points.reshape(-1, 3), *self.rays])
        self.azimuth = compute_heading(route) + AZIMUTH_OFFSET * (not side)
        self.camera = Camera(points, self.azimuth, 0 if side else ELEVATION)
        self.note = f"grid: {self.camera.grid_step:g} m" + self.note

    def format_time(self, frame: int) -> str:
        """Format the time of `frame` relative to the last observed frame."""
        seconds = round((frame - self.now) / self.fps, 2)
        return f"{seconds:+g} s".replace("-", "\N{MINUS SIGN}") if seconds else "now"

    def draw_bodies(self, panel: Panel, lw: float = 1.6) -> None:
        """Draw all bodies. The last observed pose stays, translucent, in the future frames."""
        skeleton = self.skeleton
        past = self.past
        hidden = np.nan * self.past
        panel.set_camera(self.camera, pan=self.pan)
        if self.camera.is_3d:
            self.draw_root_paths(panel, 0 if self.camera.is_level else lw)
        panel.draw_body(skeleton, np.vstack([hidden, past[-1:]]), OBSERVED, lw, 0.3)
        panel.draw_body(skeleton, np.vstack([past, hidden]), OBSERVED, 1.2 * lw, 1, "observed")

        # The samples go from far and pale to near and saturated: one tint of FORECAST each.
        truth, *samples = self.motions[:, len(past) :]
        count = len(samples)
        samples = sorted(samples[:MAX_BODIES], key=lambda poses: poses[-1, 0] @ panel.basis[:, 1])
        tints = np.linspace((0, 114, 178), (153, 199, 224), len(samples)) / 255
        bodies: list = [(poses, tint, 0.7, "forecast") for poses, tint in zip(samples, tints)][::-1]
        if np.isfinite(truth).any():  # outlined in front of many samples, or behind a single one
            index = count * (count > 1)
            bodies[index:index] = (truth, "white", 2.4, ""), (truth, TRUTH, 1.3, "truth")
        for poses, color, weight, label in bodies:
            panel.draw_body(skeleton, np.vstack([hidden, poses]), color, weight * lw, 1, label)

        if len(self.known_frames):  # filled in their own frame; the last are hollow until then
            last = self.known[self.known_frames[-1:]]
            panel.draw_lines(last, KNOWN, 0, marker="D", ms=4, mfc="w")
            panel.draw_lines(self.known, KNOWN, 0, marker="D", ms=5, label="known")

    def draw_root_paths(self, panel: Panel, lw: float, dot: float = 0) -> None:
        """Draw the root's paths on the floor, ending in markers of size `dot`, and the gaze."""
        paths = panel.camera.project_to_floor(self.motions[:, :, 0])
        now = self.now
        panel.draw_paths(paths[1:], "#66aad1", lw / 2, now, dot / 2)
        panel.draw_paths(paths[0], TRUTH, lw, now, dot)
        panel.draw_paths(paths[0, : now + 1], OBSERVED, lw, 0, dot)
        self.draw_gaze(panel)

    def draw_gaze(self, panel: Panel) -> None:
        if self.rays is not None:
            panel.draw_lines(self.rays, GAZE, ls=":", marker=".", label=self.gaze_label)

    def draw_timeline(self, panel: Panel) -> None:
        """Draw a time axis with a moving cursor."""
        now = self.now
        end = self.now + self.horizon
        ticks = [now, end] + [0] * (now > end / 8)
        panel.set_xticks(ticks, [*map(self.format_time, ticks)])
        panel.set(xlim=(0, end), yticks=[])
        panel.hlines([0, 0], [0, now], [now, end], [OBSERVED, FORECAST], lw=3)
        cursor = np.arange(end + 1)[:, None, None] * [1, 0]  # (T, 1, 2)
        panel.draw_lines(cursor, "k", marker="o", ms=11, mec="white", clip_on=False)


def draw_forecast(path: str | Path, *arrays: Any, title: str = "", **options: Any) -> None:
    """Write `Scene(*arrays, **options)` to a real-time .gif, or four of its frames to a still."""
    write = write_animation if Path(path).suffix.lower() == ".gif" else write_still
    write(path, Scene(*arrays, **options), title)


def write_animation(path: str | Path, scene: Scene, title: str) -> None:
    camera = scene.camera
    travel = np.nanmax(abs(scene.motions - scene.past[-1])[:, :, 0, :2])
    has_top_view = camera.is_3d and not camera.is_level and travel > MIN_TRAVEL
    figure = create_figure(title, 4.8, dpi=100)
    grid = figure.add_gridspec(2, 2, width_ratios=[7, 3], height_ratios=[24, 1])
    scene.draw_bodies(Panel(figure, grid[0, : 2 - has_top_view]), 2.4)
    if has_top_view:  # rotated so that what runs right in the main view runs up
        top_camera = Camera(scene.points, scene.azimuth - np.pi / 2, np.pi / 2)
        top_camera.grid_step = camera.grid_step
        panel = Panel(figure, grid[0, 1], facecolor=BACKGROUND, xlabel="top view")
        panel.set_camera(top_camera)
        scene.draw_root_paths(panel, 3, dot=8)
    scene.draw_timeline(Panel(figure, grid[1, :]))
    add_legend(figure, scene.note)
    save_animation(path, figure, len(scene.known), scene.fps)


def write_still(path: str | Path, scene: Scene, title: str) -> None:
    width, height = scene.camera.size
    rows = 1 + (height < width)
    row_height = np.clip(1.85 * rows * height / width, 1.3, 3.4 - 0.55 * rows)  # inches
    figure = create_figure(title, 0.9 + rows * (row_height + 0.35))
    for index in range(4):
        frame = scene.now + index * scene.horizon // 3
        panel = Panel(figure, rows, 4 // rows, index + 1)
        scene.draw_bodies(panel)
        label = scene.format_time(frame) + ", known" * (frame in scene.known_frames)
        if frame == scene.now > 0:
            label = f"{scene.format_time(0)} to now"
            panel.draw_body(scene.skeleton, scene.past[:1], OBSERVED, 1.6, 0.25)
        panel.set_title(label, loc="left", size=10)
        panel.set_frame(frame)
    add_legend(figure, scene.note)
    save_figure(path, figure)


class InlineAnimation:
    """`draw_forecast` without a path: a notebook plays it when it is a cell's last value."""

    def __init__(self, *arrays: Any, **options: Any) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "forecast.gif")
            draw_forecast(path, *arrays, **options)
            self.gif = path.read_bytes()

    def _repr_html_(self) -> str:
        content = base64.b64encode(self.gif).decode()
        return f'<img alt="a forecast" src="data:image/gif;base64,{content}">'


def draw_curves(path: str | Path, history: list[dict], title: str, baseline: float | None) -> None:
    """Plot the training loss and any validation ADE, with the zero-velocity `baseline`."""
    titles = {"loss": "training loss", "val_ade": "validation ADE"}
    keys = [key for key in titles if any(key in row for row in history)] or ["loss"]
    figure = create_figure(title, 3.6)
    for index, key in enumerate(keys, 1):
        panel = Panel(figure, 1, len(keys), index, xlabel="step", title=titles[key])
        steps, values = ([row[name] for row in history if key in row] for name in ("step", key))
        color = OBSERVED if key == "loss" else FORECAST
        panel.plot(steps, values, ".-", color=color, lw=2)
        if key == "val_ade":
            best = np.nan_to_num(values, nan=np.inf).argmin()
            label = f"best: {values[best]:.3g} at step {steps[best]:.0f}"
            panel.plot(steps[best], values[best], "o", color=color, ms=10, mfc="none", label=label)
            if baseline is not None:
                label = f"zero-velocity baseline: {baseline:.3g}"
                panel.axhline(baseline, color=TRUTH, ls="--", label=label)
        panel.grid(color=GRID)
    add_legend(figure)
    save_figure(path, figure)
