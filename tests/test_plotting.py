import base64
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image, ImageSequence

from sources.files import PICTURE_SIGNATURE, InputError
from sources.skeleton import MEDIAPIPE_PARENTS
from support.plotting import AZIMUTH_OFFSET, InlineAnimation, Scene, draw_curves, draw_forecast
from support.rendering import (
    ELEVATION,
    FORECAST,
    GAZE,
    KNOWN,
    OBSERVED,
    TRUTH,
    Camera,
    Panel,
    Skeleton,
    create_figure,
    save_animation,
    save_figure,
)

# Pelvis, chest, head, a hand raised above the head, and two feet.
PERSON = np.array([[0, 0, 1], [0, 0, 1.4], [0, 0, 1.7], [0, 0.3, 1.9], [0, 0.1, 0], [0, -0.1, 0]])
PARENTS = (-1, 0, 1, 1, 0, 0)


def make_walk(xs):
    return PERSON + np.array(xs)[:, None, None] * [1, 0, 0]


def find_pixels(image, color, top=0.22, bottom=0.88):
    """Return the x and y of the pixels of `color`, by default between legend and timeline."""
    pixels = np.asarray(image.convert("RGB"))
    y, x = np.nonzero((pixels == np.round(255 * np.array(to_rgb(color)))).all(-1))
    is_inside = (top * image.height <= y) & (y < bottom * image.height)
    return x[is_inside], y[is_inside]


def read_gif(path):
    with Image.open(path) as gif:
        frames = [(f.convert("RGB"), f.info["duration"]) for f in ImageSequence.Iterator(gif)]
    return zip(*frames, strict=True)


def is_in_view(camera, points):
    low, high = camera.bounds
    return ((low < points @ camera.basis) & (points @ camera.basis < high)).all()


def test_animation_shows_past_then_futures(tmp_path):
    path, gaze = tmp_path / "é f.GIF", np.tile([1.0, 0, 0], (2, 1))
    arrays = make_walk([-0.2, 0]), make_walk([0.2, 0.5, 1])[None], make_walk([1, 2, 3])
    draw_forecast(path, *arrays, parents=PARENTS, gaze=gaze)
    frames, delays = read_gif(path)
    assert delays == (30, 40, 30, 30, 1040)
    now, end = (frames[index].crop((0, 0, 540, 480)) for index in (1, 4))  # without the top view
    assert find_pixels(now, TRUTH)[0].size == find_pixels(now, FORECAST)[0].size == 0
    (body_x, body_y), (ray_x, ray_y) = find_pixels(now, OBSERVED), find_pixels(now, GAZE)
    assert ray_x.max() > body_x.max() + 50 and ray_y.max() < np.median(body_y)
    forecast_x, truth_x = (find_pixels(end, color)[0].max() for color in (FORECAST, TRUTH))
    assert body_x.max() + 50 < forecast_x < truth_x - 100
    top_view = frames[4].crop((560, 0, 800, 480))
    assert find_pixels(top_view, TRUTH)[1].min() < find_pixels(top_view, OBSERVED)[1].min() - 100


@pytest.mark.parametrize("fps, frame_count", [(30, 30), (23.976, 30), (60, 15), (120, 10)])
def test_animation_runs_in_real_time(tmp_path, fps, frame_count):
    figure = create_figure("", dpi=20)
    figure.set_layout_engine("none")
    panel = Panel(figure, (0, 0, 1, 1), xlim=(0, 31), ylim=(-1, 1))
    panel.draw_lines([np.array([[0, 0], [x + 1, 0]]) for x in range(30)], TRUTH, lw=20)
    save_animation(tmp_path / "a.gif", figure, 30, fps)
    frames, delays = read_gif(tmp_path / "a.gif")
    assert len(frames) == frame_count and min(delays) >= 20
    assert sum(delays) == pytest.approx(1000 * 30 / fps + 1000, abs=5)
    assert find_pixels(frames[0], TRUTH)[0].max() < 15
    assert find_pixels(frames[-1], TRUTH)[0].max() > 150


def test_2d_still_has_y_down_and_ignores_invisible_and_missing_joints(tmp_path):
    past, down = np.array([[[0.4, 0.5], [0.6, 0.5], [0.5, 40.0]]] * 2), np.array([0, 0.3])
    futures, truth = (past[-1:] - down)[None], past[-1:] + down
    truth[0, 0] = np.nan
    settings = dict(matplotlib.rcParams)
    draw_forecast(tmp_path / "f.png", past, futures, truth, visibility=np.array([1, 1, 0]))
    assert dict(matplotlib.rcParams) == settings
    with Image.open(tmp_path / "f.png") as image:
        x, y = zip(*(find_pixels(image, color, bottom=1) for color in (FORECAST, OBSERVED, TRUTH)))
    assert x[1].max() < min(x[0].min(), x[2].min())
    assert y[0].mean() + 80 < y[1].mean() < y[2].mean() - 80


@pytest.mark.parametrize("aspect", [None, 16 / 9, 9 / 16])
def test_2d_body_keeps_image_aspect_ratio(tmp_path, aspect):
    past = np.array([[[0.3, 0.3], [0.7, 0.7]]])
    draw_forecast(str(tmp_path / "f.gif"), past, past[None], parents=(-1, 0), aspect=aspect)
    x, y = find_pixels(next(read_gif(tmp_path / "f.gif"))[0], OBSERVED)
    assert np.ptp(x) / np.ptp(y) == pytest.approx(aspect or 1, rel=0.04)


def test_known_joints_are_filled_in_their_frame(tmp_path):
    futures, known = make_walk(np.zeros(6))[None], np.full((6, 6, 3), np.nan)
    known[3, 3] = PERSON[3]  # the raised hand
    draw_forecast(tmp_path / "f.gif", make_walk([0]), futures, known=known, parents=PARENTS)
    frames, _ = read_gif(tmp_path / "f.gif")
    before, during, after = (find_pixels(frames[index], KNOWN, 0.16)[1] for index in (3, 4, 5))
    assert before.size == after.size < during.size
    assert during.min() < find_pixels(frames[4], FORECAST, 0.16)[1].min()


def test_side_view_preserves_height_and_needs_3d():
    scene = Scene(make_walk([0]), make_walk([1, 20])[None], side=True)
    assert np.array([2, 5, 0.1]) @ scene.camera.basis == pytest.approx([2, 0.1], abs=0.01)
    with pytest.raises(InputError, match="--side needs 3D"):
        Scene(PERSON[None, :, :2], PERSON[None, None, :, :2], side=True)


def test_camera_follows_long_forecast_beyond_truth(tmp_path):
    futures = make_walk(np.linspace(0, 15, 300))[None]
    draw_forecast(tmp_path / "f.png", make_walk([0]), futures, futures[0, :30], parents=PARENTS)
    with Image.open(tmp_path / "f.png") as image:
        x, y = find_pixels(image, FORECAST, top=0.3, bottom=1)
        assert x.max() > 0.75 * image.width and np.ptp(y) > 120
        assert find_pixels(image, TRUTH, top=0.3)[0].size == 0


def test_inline_animation_embeds_gif_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    html = InlineAnimation(make_walk([0]), make_walk([1, 2])[None], parents=PARENTS)._repr_html_()
    gif = base64.b64decode(re.search('"data:image/gif;base64,(.*)"', html)[1])
    assert len(next(read_gif(io.BytesIO(gif)))) == 3 and not list(tmp_path.iterdir())


def test_invisible_bones_are_faint(tmp_path):
    pose = np.array([[0.5, 0.1], [0.5, 0.5], [0.5, 0.9]])
    figure = create_figure("", height=2, dpi=100)
    figure.set_layout_engine("none")
    panel = Panel(figure, (0, 0, 1, 1))
    panel.set_camera(Camera(pose), has_floor=False)
    panel.draw_body(Skeleton(pose, (-1, 0, 1), np.array([1, 1, 0.2])), pose[None], "black", lw=4)
    panel.set_frame(0)
    save_figure(tmp_path / "f.png", figure)
    with Image.open(tmp_path / "f.png") as image:
        assert image.getpixel((400, 60))[:3] == (0, 0, 0)
        assert 150 < image.getpixel((400, 140))[0] < 220


def test_long_title_is_not_cropped(tmp_path):
    save_figure(tmp_path / "f.png", create_figure("runs/a-long-name " * 12, height=2, dpi=100))
    with Image.open(tmp_path / "f.png") as image:
        y, x = np.nonzero(np.asarray(image.convert("L")) < 200)
    assert 10 < x.min() < 30 and 600 < x.max() < 795 and 0 < y.min() < y.max() < 50


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".png", ".PDF", ".svg", ".gif"])
def test_every_format_is_signed_and_accepts_any_text(tmp_path, suffix):
    path, arrays = tmp_path / f"f{suffix}", (make_walk([0]), make_walk([1])[None])
    # Each distinct glyph is an object in a PDF, and moves its metadata away from the file's end.
    title = r"$\invalid$ 漢字 " + "\udcff\t" + "".join(map(chr, range(0xC0, 0x180)))
    for _ in range(2):  # only a signed file is replaced
        draw_forecast(path, *arrays, gaze=np.ones((1, 3)), gaze_label="$^$ 目", title=title)
    content = path.read_bytes()
    assert suffix[1:].upper().encode() in content[:400].upper()
    assert PICTURE_SIGNATURE in content[:4096] + content[-4096:]
    if suffix == ".PDF":
        offset = int(re.search(rb"startxref\n(\d+)\n%%EOF\n$", content)[1])
        assert content[offset:].startswith(b"xref")


def test_unknown_suffix_and_foreign_file_are_refused(tmp_path):
    arrays, photo = (make_walk([0]), make_walk([1])[None]), tmp_path / "photo.png"
    with pytest.raises(InputError, match=r"f\.mp4.*\.png"):
        draw_forecast(tmp_path / "f.mp4", *arrays)
    photo.write_bytes(b"a photograph")
    with pytest.raises(InputError, match=r"photo\.png"):
        draw_forecast(photo, *arrays)
    assert list(tmp_path.iterdir()) == [photo] and photo.read_bytes() == b"a photograph"


def test_pyplot_is_not_imported():
    code = "import sys, support.plotting; assert 'matplotlib.pyplot' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("angle", [0, 2, 4])
def test_travel_is_drawn_left_to_right(angle):
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    poses = make_walk([0, 1, 2, 3]) @ rotation + [50, -20, 0]
    camera = Scene(poses[:1], poses[None, 1:], fps=1).camera
    points = poses @ camera.basis
    assert points[-1, 0, 0] - points[0, 0, 0] == pytest.approx(3 * np.cos(AZIMUTH_OFFSET), abs=0.02)
    assert points[0, 2] - points[0, 0] == pytest.approx([0, 0.7 * np.cos(ELEVATION)])
    assert is_in_view(camera, poses)


def test_truth_sets_azimuth_when_samples_scatter_sideways():
    futures = make_walk([0, 0]) + np.array([-3, 3])[:, None, None, None] * [0, 1, 0]
    assert Scene(make_walk([0]), futures, make_walk([0.5, 1])).camera.basis[0, 0] > 0.9


@pytest.mark.parametrize("moving_joint, are_feet_in_view", [(15, False), (27, True)])
def test_legs_are_framed_only_if_they_move(moving_joint, are_feet_in_view):
    pose = np.stack([np.full(33, 0.5), np.linspace(0.2, 0.5, 33)], axis=1)
    pose[25:, 1] = 0.95
    future = pose.copy()
    future[moving_joint, 0] += 0.2
    camera = Scene(pose[None], future[None, None], parents=MEDIAPIPE_PARENTS).camera
    assert is_in_view(camera, pose[-1]) == are_feet_in_view


def test_floor_is_below_feet():
    assert Camera(PERSON).floor == 0
    assert Camera(PERSON - PERSON[0]).floor == pytest.approx(-1)


def test_outlier_sample_does_not_move_floor_or_hide_truth():
    truth = make_walk([10, 20])
    camera = Scene(make_walk([0]), make_walk([1, 2])[None] - 1e4, truth).camera
    assert camera.floor == 0 and camera.size.max() < 30 and is_in_view(camera, truth)


def test_head_is_neither_raised_hand_nor_nose():
    assert Skeleton(PERSON, PARENTS).head == [2]
    assert Skeleton(np.vstack([PERSON, [0.1, 0, 1.71]]), (*PARENTS, 2)).head == [2]
    assert Skeleton(PERSON[:3] * [1, 1, 2]).head == [2]
    headset = Skeleton(np.array([[0, 0, 0], [0.2, 0, 0.15], [0, 0.25, 0], [0, -0.25, 0]]))
    assert headset.head == [0] and headset.head_radius == 0


def test_mediapipe_has_cross_bones_and_none_from_nose():
    bones = Skeleton(np.zeros((33, 2)), MEDIAPIPE_PARENTS).bones.tolist()
    assert [11, 12] in bones and [23, 24] in bones and [13, 15] in bones
    assert 0 not in np.ravel(bones)


def test_curves_show_loss_validation_and_baseline(tmp_path):
    history = [{"step": 0, "val_ade": 0.9}, {"step": 5, "loss": 2, "val_ade": 0.3}]
    draw_curves(tmp_path / "c.png", [*history, {"step": 9, "loss": 1}], "simulated", baseline=0.6)
    with Image.open(tmp_path / "c.png") as image:
        loss_x, loss_y = find_pixels(image, OBSERVED)
        val_x, val_y = find_pixels(image, FORECAST)
        assert loss_x.max() < image.width / 2 < val_x.min()
        assert loss_y[loss_x.argmin()] < loss_y[loss_x.argmax()] - 100
        middle = (val_y.min() + val_y.max()) / 2
        assert np.median(find_pixels(image, TRUTH)[1]) == pytest.approx(middle, abs=8)


@pytest.mark.filterwarnings("error")
def test_curves_without_validation_use_full_width(tmp_path):
    draw_curves(tmp_path / "c.png", [{"step": 1, "loss": 2}, {"step": 9, "loss": 1}], "", None)
    with Image.open(tmp_path / "c.png") as image:
        assert find_pixels(image, OBSERVED)[0].max() > 0.9 * image.width
        assert find_pixels(image, FORECAST)[0].size == 0
