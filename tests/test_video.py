"""Most tests mock the decoder and the tracker. The last ones need the video extra, and onnx."""

import os
import subprocess
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from motions import read_clip

from sources import video
from sources.files import InputError
from support import ROOT

SCENES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)


def make_shot(scene, frame_count, speed=0):
    return [np.roll(SCENES[scene], speed * t, axis=1) for t in range(frame_count)]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (make_shot(0, 2), []),
        (make_shot(0, 9) + make_shot(1, 9, 1) + make_shot(2, 9), [9, 18]),
        (make_shot(0, 1) + make_shot(1, 9) + make_shot(2, 1), [1, 10]),
        (make_shot(0, 9) + make_shot(1, 2) + make_shot(2, 9), [9, 11]),
        (make_shot(0, 9) + make_shot(0, 20, 4), []),  # a sudden fast pan
        ([frame for frame in make_shot(0, 9, 4) for _ in range(3)], []),  # 10 fps stored as 30
    ],
)
def test_find_cuts(frames, expected):
    assert video.find_cuts(iter(frames)) == expected


def fit_time_grid(times, stated_fps=1000):
    return video.fit_time_grid(SimpleNamespace(path="a.webm", times=times, stated_fps=stated_fps))


@pytest.mark.parametrize(("frame", "time"), [(0, 0), (100, 3.303), (299, 0)])
def test_rate_comes_from_timestamps_even_if_one_repeats_or_is_missing(frame, time):
    times = (np.arange(300) / 29.97).round(3)
    times[frame] = time
    indices, fps = fit_time_grid(times)
    assert indices.tolist() == list(range(300)) and fps == pytest.approx(29.97, abs=0.01)


def test_stated_rate_is_used_only_without_timestamps_and_if_plausible():
    assert fit_time_grid(np.zeros(3), stated_fps=25)[1] == 25
    with pytest.raises(InputError, match=r"a\.webm: has neither timestamps nor"):
        fit_time_grid(np.zeros(3))


def make_face_pose():
    """In an image 200 wide and 100 high: eyes at y = 40, mouth at y = 60, centred on x = 120."""
    pose = np.full((33, 2), [120.0, 50.0])
    pose[1:4], pose[4:7] = (128, 40), (112, 40)
    pose[7:9], pose[9:11] = [(135, 45), (105, 45)], (120, 60)
    return pose / (200, 100)


def test_face_crop_is_square_in_pixels_and_centred():
    frame = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)
    np.testing.assert_array_equal(video.crop_face(frame, make_face_pose()), frame[24:76, 94:146])
    at_edge = np.asarray(video.crop_face(frame, make_face_pose() - (0, 0.3)))
    np.testing.assert_array_equal(at_edge[6:], frame[:46, 94:146])
    assert not at_edge[:6].any()


@pytest.mark.parametrize(
    ("scale", "offset"),
    [(np.nan, 0), (1, (0, -0.5)), (0.3, 0), ((-1, 1), (1, 0))],
    ids=["untracked", "outside", "small", "facing away"],
)
def test_no_crop_without_a_face(scale, offset):
    pose = make_face_pose() * scale + offset
    assert video.crop_face(np.zeros((100, 200, 3), np.uint8), pose) is None


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize(
    ("name", "subject", "expected"),
    [
        ("talk 1.2.MP4", None, "talk 1.2/talk 1.2"),
        ("zoë/a.mov", None, "zoë/a"),
        ("zoë/monday/a.mov", None, "zoë/monday-a"),
        ("test/zoë/a.mov", None, "test/zoë/a"),
        ("Train/a.mov", None, "train/a/a"),
        ("test.mp4", None, "test-video/test"),
        ("cmuTest.mp4", None, "cmuTest-video/cmuTest"),
        ("training/ana/a.mp4", None, "train/ana/a"),
        ("cmu/test/ana/a.mp4", None, "test/ana/a"),
        ("monday/a.mov", "zoë", "zoë/monday-a"),
    ],
)
def test_output_prefix_names_split_and_subject(tmp_path, name, subject, expected):
    create_files(tmp_path, name, "notes.txt", "._a.mp4", ".trash/b.mp4")
    prefixes = video.plan_outputs(tmp_path, Path("out"), subject)
    assert prefixes == {tmp_path / name: Path("out", expected)}


def test_single_video_is_one_subject(tmp_path):
    create_files(tmp_path, "a.ogv")
    path = tmp_path / "a.ogv"
    assert video.plan_outputs(path, Path("out"), None) == {path: Path("out/a/a")}


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_linked_directories_are_read_once(tmp_path):
    create_files(tmp_path, "in/ana/a.mp4", "other/b.mp4")
    for link, target in {"in/ana/up": "in", "in/alias": "in/ana", "in/bo": "other"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert sorted(path.name for path in video.find_videos(tmp_path / "in")) == ["a.mp4", "b.mp4"]


def test_invalid_paths_are_refused(tmp_path):
    for source in (tmp_path, tmp_path / "missing.mp4"):
        with pytest.raises(InputError, match="neither a file nor a directory of videos"):
            video.plan_outputs(source, Path("out"), None)
    create_files(tmp_path, "a.mp4", "A.mov")
    with pytest.raises(InputError, match="rename one"):
        video.plan_outputs(tmp_path, Path("out"), None)
    with pytest.raises(InputError, match="plain directory name"):
        video.main([str(tmp_path), "--out", "out", "--subject", "../a"])


def test_missing_pose_model_flag_gives_the_address():
    with pytest.raises(InputError, match=r"https://\S+full\.task and pass it as --pose-model"):
        video.main(["a.mp4", "--out", "out"])


class MockTracker(nullcontext):
    """Detects no person in scene 2, nor in its second frame. x counts the frames it was given."""

    def __init__(self, path):
        super().__init__(self)
        self.timestamps = []

    def close(self):
        assert not self.timestamps

    def detect_for_video(self, frame, timestamp):
        assert type(timestamp) is int and timestamp > max(self.timestamps, default=-1)
        self.timestamps.append(timestamp)
        point = SimpleNamespace(x=len(self.timestamps) / 100, y=0.5, visibility=0.75)
        is_lost = len(self.timestamps) == 2 or (frame == SCENES[2]).all()
        return SimpleNamespace(pose_landmarks=[] if is_lost else [[point] * 33])


@pytest.fixture
def convert_frames(tmp_path, monkeypatch):
    """Run the command with every video decoding to the given frames. Return the clips by name."""

    def run_main(frames, *flags, stated_seconds=0, pause=0):
        times = np.arange(len(frames)) / 25 + pause * (np.arange(len(frames)) >= 5)
        attributes = dict(times=times, stated_seconds=stated_seconds, aspect=16 / 9)
        attributes["read_frames"] = frames.__iter__
        monkeypatch.setattr(video, "Video", lambda path: SimpleNamespace(path=path, **attributes))
        paths = [str(tmp_path / "in"), "--out", str(tmp_path / "out")]
        video.main([*paths, "--pose-model", "any.task", *flags])
        return {path.name: read_clip(path) for path in sorted(tmp_path.glob("out/*/*"))}

    create_files(tmp_path, "in/zoë/a [1].mp4")
    formats = SimpleNamespace(SRGB=1)
    mediapipe = SimpleNamespace(Image=lambda _, frame: frame, ImageFormat=formats)
    affect_model = SimpleNamespace(
        channel_names=("a_logit", "b_logit"), compute_logits=lambda _, pose: pose[:2, 0]
    )
    monkeypatch.setitem(sys.modules, "mediapipe", mediapipe)
    monkeypatch.setattr(video, "create_tracker", MockTracker)
    monkeypatch.setattr(video, "AffectModel", lambda path: affect_model)
    return run_main


def test_each_shot_with_a_person_is_a_clip_with_a_new_tracker(convert_frames, capsys):
    frames = make_shot(0, 9) + make_shot(2, 9) + make_shot(1, 4)
    clips = convert_frames(frames, "--affect-model", "any.onnx", stated_seconds=4)
    lengths = {name: len(clip) for name, clip in clips.items()}
    assert lengths == {"a [1]-000000.npz": 9, "a [1]-000018.npz": 4}
    clip = clips["a [1]-000018.npz"]
    for stream in (clip.pose[:, 0, 0], clip.affect[:, 1]):
        np.testing.assert_allclose(stream, [0.01, np.nan, 0.03, 0.04])
    np.testing.assert_allclose(clip.visibility[:, 0], [0.75, np.nan, 0.75, 0.75])
    assert clip.fps == pytest.approx(25) and clip.joints[0] == "nose" and clip.aspect == 16 / 9
    assert clip.channel_names == {"affect": ("a_logit", "b_logit")}
    output = capsys.readouterr().out
    assert "2 shot(s) with a person" in output and "only 0.9 of its stated 4.0 s" in output


def test_timestamp_gap_becomes_nan_frames(convert_frames):
    (clip,) = convert_frames(make_shot(0, 10), pause=2).values()
    assert clip.fps == 25
    assert np.flatnonzero(np.isfinite(clip.pose[:, 0, 0])).tolist() == [0, 2, 3, 4, *range(55, 60)]
    with pytest.raises(InputError, match=r"mp4: .* invalid timestamps"):
        convert_frames(make_shot(0, 10), "--overwrite", pause=1e4)


def test_existing_clips_are_replaced_only_with_overwrite(convert_frames, tmp_path):
    with pytest.raises(InputError, match="no person detected"):
        convert_frames(make_shot(2, 5))
    convert_frames(make_shot(0, 9) + make_shot(1, 9))
    create_files(tmp_path, "in/zoë/a [1]-000009.mp4")
    with pytest.raises(InputError, match="--resume, --overwrite"):
        convert_frames(make_shot(0, 5))
    assert [len(clip) for clip in convert_frames(make_shot(0, 5), "--resume").values()] == [9, 5, 9]
    (tmp_path / "in/zoë/a [1]-000009.mp4").unlink()
    assert len(convert_frames(make_shot(2, 5), "--overwrite")) == 3  # no person: nothing is deleted
    clips = convert_frames(make_shot(0, 7), "--overwrite")
    lengths = {name: len(clip) for name, clip in clips.items()}
    assert lengths == {"a [1]-000000.npz": 7, "a [1]-000009-000000.npz": 5}


def test_failed_write_keeps_the_old_clips(convert_frames, tmp_path, monkeypatch):
    convert_frames(make_shot(0, 5))
    write_clip = video.write_clip

    def fail_on_second_shot(clip, path):
        if len(clip) == 8:
            raise OSError("full")
        write_clip(clip, path)

    monkeypatch.setattr(video, "write_clip", fail_on_second_shot)
    with pytest.raises(InputError, match="cannot be written: full"):
        convert_frames(make_shot(0, 9) + make_shot(1, 8), "--overwrite")
    assert [len(read_clip(path)) for path in tmp_path.glob("out/*/*")] == [5]


def run_command(directory, setup, *flags):
    """Run the command without torch, after the code `setup`. Return its one line of error."""
    create_files(directory, "a.mp4")
    (directory / "pose.task").write_text("<html>")
    script = (
        f"import runpy, sys; sys.modules['torch'] = None\n{setup}\n"
        "runpy.run_module('sources.video', run_name='__main__')"
    )
    paths = [directory, "--out", directory / "out", "--pose-model", directory / "pose.task"]
    command = [sys.executable, "-c", script, *paths, *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    assert not (directory / "out").exists()
    return result.stderr


def test_missing_package_is_named(tmp_path):
    assert "pip install mediapipe" in run_command(tmp_path, "sys.modules['mediapipe'] = None")


@pytest.mark.parametrize(
    ("version", "expected"), [((3, 14), "pip install onnxruntime"), ((3, 15), "use Python 3.14")]
)
def test_missing_onnxruntime_message_depends_on_python_version(monkeypatch, version, expected):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(video, "sys", SimpleNamespace(version_info=version))
    with pytest.raises(InputError, match=expected):
        video.AffectModel(Path("any.onnx"))


def test_system_library_missing_at_import_is_named(tmp_path):
    (tmp_path / "mediapipe.py").write_text("raise ImportError('libGL.so.1: cannot open')")
    error = run_command(tmp_path, f"sys.path.insert(0, {str(tmp_path)!r})")
    assert "apt install" in error and "libGL.so.1" in error


def test_telemetry_is_disabled_before_onnxruntime_is_imported(monkeypatch, tmp_path):
    events = []

    def import_runtime(name):
        events.append(os.environ["ORT_DISABLE_TELEMETRY"])
        return SimpleNamespace(disable_telemetry_events=lambda: events.append("disabled"))

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.setattr(video, "import_module", import_runtime)
    (tmp_path / "a.onnx").write_text("<html>")
    with pytest.raises(InputError, match="not an ONNX model"):
        video.AffectModel(tmp_path / "a.onnx")
    assert events == ["1", "disabled"]


# With the video extra -----------------------------------------------------------------------------


def test_system_library_missing_at_first_use_is_named(tmp_path):
    pytest.importorskip("mediapipe")
    setup = (
        "import ctypes, mediapipe, unittest.mock\n"
        "ctypes.CDLL = unittest.mock.Mock(side_effect=OSError('libEGL.so.1: cannot open'))"
    )
    error = run_command(tmp_path, setup)
    assert "apt install libegl1" in error and "libEGL.so.1" in error


def test_invalid_pose_models_are_refused(tmp_path):
    pytest.importorskip("mediapipe")
    assert "pose.task: not a MediaPipe pose model" in run_command(tmp_path, "")
    for members in (["face_detector"], ["pose_detector", "pose_landmarks_detector"]):
        with zipfile.ZipFile(tmp_path / "other.task", "w") as archive:
            for member in members:
                archive.writestr(f"{member}.tflite", "no weights" * 10)
        with pytest.raises(InputError, match=r"other\.task: not a MediaPipe pose model"):
            video.create_tracker(tmp_path / "other.task")
    with pytest.raises(InputError, match=r"missing\.task: cannot be read"):
        video.create_tracker(tmp_path / "missing.task")


def test_decoder_yields_rgb_frames_and_timestamps(tmp_path, capfd):
    cv2 = pytest.importorskip("cv2")
    path = tmp_path / "colours.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 24, (64, 48))
    for bgr in [(0, 0, 255)] * 5 + [(255, 0, 0)] * 5:
        writer.write(np.full((48, 64, 3), bgr, np.uint8))
    writer.release()
    frames = list((decoder := video.Video(path)).read_frames())
    np.testing.assert_allclose(frames[0][0, 0], (255, 0, 0), atol=5)
    np.testing.assert_allclose(decoder.times, np.arange(10) / 24)
    assert video.find_cuts(frames) == [5] and decoder.aspect == 64 / 48
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"truncated.*ffmpeg"), video.suppress_stderr():
        video.Video(path)
    assert capfd.readouterr().err == ""


@pytest.fixture
def write_affect_model(tmp_path, monkeypatch):
    """A file with HSEmotion's interface: output k is k + 1 times the mean of input channel 0."""
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")

    def write_model(name, output_count, size):
        weights = ", ".join(map(str, [*range(1, output_count + 1), *[0] * 2 * output_count]))
        text = f"""<ir_version: 8, opset_import: ["" : 13]>
            model (float[batch, 3, {size}, {size}] face) => (float[batch, {output_count}] logits)
            <float[3, {output_count}] weights = {{{weights}}}> {{
                colour = ReduceMean <axes = [2, 3], keepdims = 0> (face)
                logits = MatMul (colour, weights)
            }}"""
        (tmp_path / name).write_bytes(onnx.parser.parse_model(text).SerializeToString())
        return tmp_path / name

    return write_model


@pytest.mark.parametrize(
    ("name", "output_count", "size", "expected_size", "expected_red"),
    [
        ("enet_b0_8.onnx", 8, 224, 224, 2.2489),  # (1 - 0.485) / 0.229
        ("enet_b2_7.onnx", 7, "S", 260, 2.2489),
        ("mbf_va_mtl.onnx", 10, "S", 112, 1),  # MobileFaceNet takes values from -1 to 1
    ],
)
def test_affect_is_the_logits_of_the_normalized_face(
    write_affect_model, name, output_count, size, expected_size, expected_red
):
    model = video.AffectModel(write_affect_model(name, output_count, size))
    frame, width = np.zeros((100, 200, 3), np.uint8), min(output_count, 8)
    frame[24:76, 94:146, 0] = 255
    assert model.size == expected_size
    expected = expected_red * np.arange(1, width + 1)
    np.testing.assert_allclose(model.compute_logits(frame, make_face_pose()), expected, rtol=1e-3)
    lost = model.compute_logits(frame, make_face_pose() * np.nan)
    np.testing.assert_array_equal(lost, np.full(width, np.nan))
    emotions = "anger contempt disgust fear happiness neutral sadness surprise"
    emotions = emotions.replace("contempt", "") if width == 7 else emotions
    assert model.channel_names == tuple(f"{emotion}_logit" for emotion in emotions.split())


def test_other_affect_models_are_refused(write_affect_model, tmp_path):
    with pytest.raises(InputError, match=r"shape \(1, 1000\)"):
        video.AffectModel(write_affect_model("imagenet.onnx", 1000, 224))
    (tmp_path / "page.onnx").write_text("<html>")
    for path in (tmp_path / "page.onnx", write_affect_model("huge.onnx", 8, 100_000)):
        with pytest.raises(InputError, match="not an ONNX model"):
            video.AffectModel(path)
