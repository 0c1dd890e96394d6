"""Drawing primitives: a figure, panels that project and animate poses, and their image files.

pyplot is never imported and no rcParams are changed, so a notebook's state is untouched.

Axes: T frames, J joints, C coordinates, N polylines or points, P points of a polyline.
"""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import axes, colors, font_manager, patches, text, transforms
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy import ndarray
from PIL import Image

from sources.files import PICTURE_SIGNATURE, PICTURE_SUFFIXES, open_output
from sources.skeleton import MEDIAPIPE_PARENTS

# Orange against blue, after Okabe and Ito, is distinguishable with common colour blindness.
OBSERVED, TRUTH, FORECAST, GAZE, KNOWN = "#4a5058", "#d55e00", "#0072b2", "#009e73", "#a3129b"
MUTED, GRID, BACKGROUND, INVALID = "#6a737d", "#dde1e6", "#f1f3f5", "#d4002a"

MAX_GIF_FPS = 50  # browsers slow down anything faster
ELEVATION = 0.45  # radians: the camera's default downward pitch
HEAD_RADIUS = 0.095  # metres
MIN_BODY_SIZE = 0.8  # metres; anything smaller is a tracked object, such as a headset

# MediaPipe's joint indices. Its tree is rooted at the nose, so it lacks the bones across the eyes,
# mouth, shoulders, hips and soles.
EARS, MOUTH, SHOULDERS = [7, 8], [9, 10], [11, 12]
CROSS_BONES = [[1, 3], [4, 6], MOUTH, SHOULDERS, [23, 24], [29, 31], [30, 32]]

type Frames = Sequence | ndarray  # one value per frame; the last is held in all later frames


# Geometry -----------------------------------------------------------------------------------------


class Skeleton:
    """The bones, head and visible joints of a body."""

    def __init__(
        self,
        pose: ndarray,  # (J, C), any one pose of the body
        parents: Sequence[int] | None = None,
        visibility: ndarray | None = None,  # (J,) from 0 to 1
    ) -> None:
        self.is_visible = np.full(len(pose), visibility is None or visibility >= 0.5)
        parents = () if parents is None else tuple(parents)
        self.is_mediapipe = parents == MEDIAPIPE_PARENTS
        first_parent = SHOULDERS[0] * self.is_mediapipe  # omit MediaPipe's bones from the nose
        bones = [[parent, joint] for joint, parent in enumerate(parents) if parent >= first_parent]
        self.bones = np.array(bones + CROSS_BONES * self.is_mediapipe, int).reshape(-1, 2)  # (N, 2)
        self.head = [0]  # the joints whose mean is the head's centre
        self.head_radius = 0.0
        if self.is_mediapipe:
            self.head = EARS
            self.head_radius = 0.45 * math.dist(pose[EARS].mean(0), pose[SHOULDERS].mean(0))
        elif pose.shape[1] == 3 and math.hypot(*np.ptp(pose, 0)) > MIN_BODY_SIZE:
            self.head = [find_head(pose, parents)]
            self.head_radius = HEAD_RADIUS * (len(bones) > 2)


def find_head(pose: ndarray, parents: Sequence[int]) -> int:
    """Return the upper body's leaf with the shortest chain to the root: a hand's is longer."""

    def measure_chain(joint: int) -> float:
        parent = parents[joint]
        return 0 if parent < 0 else math.dist(pose[joint], pose[parent]) + measure_chain(parent)

    upper_leaves = {*np.flatnonzero(pose[:, 2] > pose[0, 2] + 0.2)} - {*parents}
    if not parents or not upper_leaves:
        return int(pose[:, 2].argmax())
    leaf = min(upper_leaves, key=measure_chain)
    bone = pose[leaf] - pose[parents[leaf]]
    is_nose = bone[2] < math.hypot(*bone) / 2 < HEAD_RADIUS  # a short, level bone
    return parents[leaf] if is_nose else leaf


def compute_heading(points: ndarray) -> float:
    """Return the azimuth of the first principal axis of `points` (..., 3), signed by time order."""
    ground = points[np.isfinite(points).all(-1), :2]  # (N, 2)
    ground -= ground.mean(0)
    axis = np.linalg.eigh(ground.T @ ground)[1][:, -1]
    x, y = axis * np.copysign(1, np.arange(len(ground)) @ ground @ axis)
    return math.atan2(y, x)


class Camera:
    """An orthographic projection, and the bounds that contain `points`, in the data's units."""

    def __init__(
        self,
        points: ndarray,  # (..., C)
        azimuth: float = 0,  # the direction on the floor that is drawn to the right
        elevation: float = ELEVATION,
        aspect: float | None = None,  # in 2D, the image's width / height
    ) -> None:
        points = points[np.isfinite(points).all(-1)]  # (N, C)
        self.is_3d = points.shape[1] == 3
        self.is_level = not elevation
        self.basis = np.diag([aspect or 1, -1.0])  # (C, 2): right and up. An image's y points down.
        margin = 0.06
        if self.is_3d:
            cos = math.cos(azimuth)
            sin = math.sin(azimuth)
            tilt = math.sin(elevation)
            self.basis = np.array([[cos, -sin * tilt], [sin, cos * tilt], [0, math.cos(elevation)]])
            # Root-relative bodies and headsets have no floor at z = 0, so it goes below them.
            lowest, highest = np.percentile(points[:, 2], [1, 99])
            self.floor = min(0 if -0.1 < lowest < 2 else lowest, highest - 0.6)
            points = np.vstack([points, self.project_to_floor(points)])
            margin = 0.15
        self.target = points[0]
        projected = points @ self.basis
        self.bounds = projected.min(0) - margin, projected.max(0) + margin
        self.size = np.ptp(self.bounds, 0)  # width and height
        self.grid_step = 2 ** max(-1, math.ceil(math.log2(max(self.size) / 12)))  # 12 cells at most

    def project_to_floor(self, points: ndarray) -> ndarray:
        return points * [1, 1, 0] + [0, 0, self.floor]


# Panels -------------------------------------------------------------------------------------------


class Panel(axes.Axes):
    """Frameless axes whose artists can change per frame. Takes `add_subplot`'s arguments."""

    basis = np.eye(2)  # the projection, until `set_camera`

    def __init__(self, figure: Figure, *cell: Any, **options: Any) -> None:
        super().__init__(figure, *cell, **options)
        figure.add_axes(self)
        self.tick_params(colors=MUTED, labelsize=9, length=0)
        self.spines[:].set_visible(False)
        # Each artist, back to front, with the setter that receives its value for a frame.
        self.updates: dict[Any, tuple] = {}
        self.offset = transforms.Affine2D()  # translates all geometry when the camera pans

    def draw(self, renderer: Any) -> None:
        self.autoscale_view()  # each layout pass widens the limits for the aspect ratio; undo that
        super().draw(renderer)

    def set_frame(self, frame: int) -> None:
        for setter, frames in self.updates.values():
            setter(frames[min(frame, len(frames) - 1)])

    def set_camera(self, camera: Camera, has_floor: bool = True, pan: Any = None) -> None:
        """Project through `camera`, which `pan` (T, 3) moves. Draw the floor or the image area."""
        self.camera, self.basis = camera, camera.basis
        self.update_datalim(camera.bounds)
        self.set(xticks=[], yticks=[], xmargin=0, ymargin=0, aspect=1, adjustable="datalim")
        if has_floor and camera.is_3d:
            steps = np.arange(-200, 201)[:, None] * camera.grid_step  # enough for a long pan
            grid = np.dstack(np.broadcast_arrays(steps, steps[[0, -1], 0], 0))  # (N, 2, 3)
            grid = np.vstack([grid, grid[..., [1, 0, 2]]])
            color, marker = GRID, ""
            if camera.is_level:  # one line with tick marks
                grid = steps * self.basis[:, 0]
                color, marker = MUTED, "|"
            points = camera.project_to_floor(camera.target + grid)
            floor = self.draw_lines([points], color, 0.7, marker=marker)
            if pan is not None:
                self.set_frame(0)  # sets the floor's points once; later frames set the offset
                offsets = -pan @ self.basis
                self.updates[floor] = lambda xy: self.offset.clear().translate(*xy), offsets
        elif has_floor:
            self.add_artist(patches.Rectangle((0, -1), self.basis[0, 0], 1, color=BACKGROUND))

    def draw_lines(self, frames: Frames, color: Any, lw: float = 2, **style: Any) -> Any:
        """Draw the polylines `frames[n]` (..., P, C) in frame n. NaN hides a point."""
        (line,) = self.plot([], color=color, lw=lw, solid_capstyle="round", snap=False, **style)
        line.set(transform=self.offset + self.transData, in_layout=False, animated=True)

        def set_points(points: ndarray) -> None:
            # One line with NaN separators draws much faster than one line per polyline.
            separated = np.concatenate([points, np.nan * points[..., :1, :]], -2)
            line.set_data((separated @ self.basis).reshape(-1, 2).T)

        self.updates[line] = set_points, frames
        return line

    def draw_paths(
        self, paths: ndarray, color: str, lw: float, start: int = 0, dot: float = 0, **style: Any
    ) -> None:
        """Extend `paths` (..., T, C) from frame `start` on, ending in a marker of size `dot`."""
        frames = [paths[..., start : frame + 1, :] for frame in range(paths.shape[-2])]
        self.draw_lines(frames, color, lw, **style)
        self.draw_lines([path[..., -1:, :] for path in frames], color, marker="o", ms=dot)

    def draw_body(
        self,
        skeleton: Skeleton,
        poses: ndarray,  # (T, J, C)
        color: Any,
        lw: float = 2,
        alpha: float = 1,
        label: str = "",
    ) -> None:
        """Draw a stick figure. The bones of joints that are not visible are faint."""
        if not skeleton.is_visible.all():
            self.draw_lines(poses[:, skeleton.bones], color, lw, alpha=0.22 * alpha)
        visible = np.where(skeleton.is_visible[:, None], poses, np.nan)
        bones = visible[:, skeleton.bones]  # (T, N, 2, C)
        if skeleton.is_mediapipe:  # add a neck
            bones = np.hstack([bones, visible[:, [[MOUTH, SHOULDERS]]].mean(3)])
        self.draw_lines(bones, color, lw, alpha=alpha, label=label)
        if skeleton.head_radius:
            head = patches.Circle((0, 0), skeleton.head_radius, color=color, lw=lw, zorder=2)
            head.set(fill=not skeleton.is_mediapipe, alpha=alpha, animated=True)
            self.add_artist(head).set(transform=self.offset + self.transData, in_layout=False)
            self.updates[head] = head.set_center, poses[:, skeleton.head].mean(1) @ self.basis
            return
        self.draw_lines(visible[:, :, None], color, alpha=alpha, marker="o", ms=2.2 * lw)
        if self.camera.is_3d:  # a vertical line locates a tracked object above the floor
            plumb = np.hstack([poses[:, :1], self.camera.project_to_floor(poses[:, :1])])
            self.draw_lines(plumb, color, lw, alpha=0.22 * alpha)


# Figures ------------------------------------------------------------------------------------------


def create_figure(title: str, height: float = 4.5, dpi: int = 125) -> Figure:
    """Return an 8-inch-wide figure whose constrained layout leaves room for title and legend."""
    figure = Figure((8, height), dpi, facecolor="white")
    figure.set_layout_engine("constrained", rect=(0.02, 0.01, 0.96, 0.99 - 0.75 / height))
    size = np.clip(860 / (len(title) + 1), 8.5, 13)  # a long title shrinks to fit, and then wraps
    title = textwrap.fill(title, 101)
    figure.text(0.025, 1 - 0.25 / height, title, size=size, weight="bold", va="center")
    return figure


def add_legend(figure: Figure, note: str = "") -> None:
    """List each distinct label of the figure's artists below the title, and `note` on the right."""
    handles: dict = {}
    for panel in figure.axes:
        artists, labels = panel.get_legend_handles_labels()
        handles.update(zip(labels, artists))
    y = 1 - 0.57 / figure.get_figheight()
    figure.text(0.975, y, note, color=MUTED, size=9, ha="right", va="center")
    figure.legend(
        handles.values(),
        handles,
        loc="center left",
        bbox_to_anchor=(0.01, y),
        ncols=9,
        frameon=False,
        handlelength=1.2,
        columnspacing=1.2,
    )


def sanitize_text(figure: Figure) -> None:
    """Disable mathtext and replace missing glyphs: a surrogate would raise, and CJK would warn."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans:bold"))
    for artist in figure.findobj(text.Text):
        if content := artist.get_text():
            glyphs = (c if c == "\n" or font.get_char_index(ord(c)) else "\ufffd" for c in content)
            artist.set(text="".join(glyphs), parse_math=False)


def save_figure(path: str | Path, figure: Figure) -> None:
    """Write a signed .png, .pdf or .svg."""
    sanitize_text(figure)
    with open_output(path, PICTURE_SIGNATURE, PICTURE_SUFFIXES) as temporary:
        suffix = Path(path).suffix[1:].lower()
        metadata = {"Creator": PICTURE_SIGNATURE.decode()}
        figure.savefig(temporary, format=suffix, dpi="figure", metadata=metadata)
        if suffix == "pdf":  # its metadata can be far from both ends, so sign the trailer too
            trailer = b"%% %s\nstartxref" % PICTURE_SIGNATURE
            temporary.write_bytes(temporary.read_bytes().replace(b"startxref", trailer))


def save_animation(path: str | Path, figure: Figure, frame_count: int, fps: float) -> None:
    """Write a signed GIF of the figure's panels, which loops in real time with a 1 s pause."""
    sanitize_text(figure)
    panels = figure.findobj(Panel)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # blitting: the static artists are drawn only once
    background = canvas.copy_from_bbox(figure.bbox)

    # A fixed palette is fast and does not flicker: each colour with its tints, for antialiasing.
    rgba = colors.to_rgba_array(["k", OBSERVED, TRUTH, FORECAST, GAZE, KNOWN, INVALID, GRID])
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.linspace(255 * rgba[:, :3], 255, 6).round().astype("uint8").tobytes())

    def render_frame(frame: int) -> Image.Image:
        canvas.restore_region(background)
        for panel in panels:
            panel.set_frame(frame)
            for artist in panel.updates:
                panel.draw_artist(artist)
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        return image.quantize(palette=palette, dither=Image.Dither.NONE)

    starts = range(0, frame_count, math.ceil(fps / MAX_GIF_FPS))
    images = map(render_frame, [*starts[:-1], frame_count - 1])
    # GIF delays are multiples of 10 ms. Rounding the timestamps, not the delays, avoids drift.
    delays = 10 * np.diff(np.round(np.r_[starts, frame_count + fps] * 100 / fps))
    with open_output(path, PICTURE_SIGNATURE, PICTURE_SUFFIXES) as temporary:
        next(images).save(
            temporary,
            "GIF",
            append_images=images,
            duration=list(delays),
            loop=0,
            comment=PICTURE_SIGNATURE,
        )
