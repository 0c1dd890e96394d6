"""Turn each shot of a video into a clip: MediaPipe Pose for the body, HSEmotion for the face.

    python -m sources.video VIDEOS --out DIR --pose-model FILE.task [--affect-model FILE.onnx]

Splits keep a subject together. Each subdirectory is one subject; so is each video outside them.
MediaPipe reports usage figures to Google and has no switch for it. It also works offline.
"""

import glob
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from PIL import Image

from sources.clip import Clip, write_clip
from sources.files import InputError, convert_errors, list_files, read_bytes, write_atomically
from sources.landmarks import EMOTIONS, fit_period, interpolate_frames
from sources.loading import assign_labels, find_split_word
from support.cli import Parser, run_command

SUFFIXES = ".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .mts .wmv"
POSE_MODEL_URL = (
    "https://storage.googleapis.com/mediapipe-models/"
    "pose_landmarker/pose_landmarker_full/float16/1/pose_landmarker_full.task"
)
MISSING_LIBRARY = (
    "video needs a system library; on Debian: apt install libegl1 libgles2 libgl1 libglib2.0-0"
)
MIN_CUT_CHANGE = 0.03  # the mean absolute change of a thumbnail, whose values are from 0 to 1
MIN_FACE_SIZE = 24  # pixels
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # mean and standard deviation


def import_package(name: str) -> Any:
    message = f"video needs a package: pip install {name}"
    if name == "onnxruntime" and sys.version_info >= (3, 15):
        message = "--affect-model needs onnxruntime, which has no build for 3.15; use Python 3.14"
    with convert_errors(MISSING_LIBRARY, ImportError), convert_errors(message, ModuleNotFoundError):
        return import_module(name)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """FFmpeg and MediaPipe log from C++ straight to file descriptor 2, even without an error."""
    with open(os.devnull, "w") as null, open(os.dup(2), "w") as stderr:
        os.dup2(null.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


# Decoding -----------------------------------------------------------------------------------------


class Video:
    """A video file. Frames are decoded one at a time, so memory does not grow with its length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if len(list(islice(self.read_frames(), 2))) < 2:
            raise InputError(
                f"{path}: empty, truncated, or in a format that OpenCV cannot decode; "
                "convert it: ffmpeg -i OLD -fps_mode vfr -c:v libx264 NEW.mp4"
            )

    def read_frames(self) -> Iterator[ndarray]:
        """Yield upright RGB frames (height, width, 3). Append each one's seconds to `times`."""
        import cv2  # MediaPipe installs it

        capture = cv2.VideoCapture(str(self.path.absolute()), cv2.CAP_FFMPEG)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # phones store portrait video rotated
        self.stated_fps = capture.get(cv2.CAP_PROP_FPS)
        self.stated_seconds = capture.get(cv2.CAP_PROP_FRAME_COUNT) / max(self.stated_fps, 1)
        # The sample aspect ratio: some cameras store pixels that are not square.
        width = capture.get(cv2.CAP_PROP_SAR_NUM)
        height = capture.get(cv2.CAP_PROP_SAR_DEN)
        pixel_aspect = width / height if width and height else 1
        if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180:
            pixel_aspect **= -1
        self.times: list[float] = []
        while (frame := capture.read()[1]) is not None:
            self.times.append(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            self.aspect = frame.shape[1] / len(frame) * pixel_aspect
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def find_cuts(frames: Iterable[ndarray]) -> list[int]:
    """Return the first frame of every shot but the first.

    Fast motion changes many consecutive frames; a cut changes one. So a cut is a change twice as
    large as the others within six frames, except for their largest, which may be a cut too.
    """
    thumbnails = (
        np.asarray(Image.fromarray(frame).resize((32, 32), Image.Resampling.BOX)) / 255
        for frame in frames
    )
    change = np.array([abs(after - before).mean() for before, after in pairwise(thumbnails)])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(change, 6), 13)  # (T - 1, 13)
    baseline = np.sort(np.delete(windows, 6, axis=1))[:, -2]  # (T - 1,)
    return list(np.flatnonzero(change > np.maximum(MIN_CUT_CHANGE, 2 * baseline)) + 1)


def fit_time_grid(video: Video) -> tuple[ndarray, float]:
    """Return each frame's index on a regular grid, and the grid's rate.

    Phones and webcams vary their rate and drop frames. Browsers repeat some timestamps, and state
    a rate of 1000. AVI files give their last frames no timestamp.
    """
    times = np.array(video.times)
    frames = np.arange(len(video.times))
    valid = np.unique(np.maximum.accumulate(times), return_index=True)[1]  # increasing timestamps
    if len(valid) < 2:
        if not 1 <= video.stated_fps <= 250:
            raise InputError(f"{video.path}: has neither timestamps nor a frame rate")
        return frames, video.stated_fps
    step = np.median(np.diff(times[valid]) / np.diff(valid))
    times = np.interp(frames, valid, times[valid]) + step * (frames - valid[-1]).clip(0)
    indices, period = fit_period(times - times[0], [])
    return indices, round(1 / period, 3)


# The two models -----------------------------------------------------------------------------------


def create_tracker(path: Path) -> Any:
    """Return a MediaPipe pose tracker of the .task file `path`."""
    tasks = import_package("mediapipe").tasks
    content = read_bytes(path)
    options = tasks.vision.PoseLandmarkerOptions(
        tasks.BaseOptions(model_asset_buffer=content), tasks.vision.RunningMode.VIDEO
    )
    message = f"{path}: not a MediaPipe pose model, such as {POSE_MODEL_URL}"
    with (
        convert_errors(MISSING_LIBRARY, OSError),  # the native library is loaded on first use
        convert_errors(message, FileNotFoundError, RuntimeError, ValueError),
    ):
        return tasks.vision.PoseLandmarker.create_from_options(options)


def crop_face(frame: ndarray, pose: ndarray) -> Image.Image | None:
    """Return a square from forehead to chin, or None if the face is not visible or is too small.

    The pose's own landmarks locate it, so that the face and the body are the same person's.
    """
    face = pose[:11]  # nose, three points of each eye, ears, corners of the mouth
    is_inside = (abs(face[[0, 2, 5, 9, 10]] - 0.5) <= 0.5).all()  # false for NaN
    face = face * frame.shape[1::-1]  # (11, 2) in pixels
    eyes = face[1:7].mean(axis=0)
    mouth = face[9:].mean(axis=0)
    across, down = face[7] - face[8], mouth - eyes
    # Yaw foreshortens one of these two lengths, and pitch the other.
    size = max(2.6 * math.hypot(*down), 1.4 * math.hypot(*across))
    is_facing_away = across[0] * down[1] < across[1] * down[0]  # the left ear is on the left
    if not is_inside or is_facing_away or size < MIN_FACE_SIZE:
        return None
    corner = (eyes + mouth - size) / 2
    return Image.fromarray(frame).crop((*corner, *corner + size))


class AffectModel:
    """An HSEmotion ONNX file: from a face to the logits of its emotions."""

    def __init__(self, path: Path) -> None:
        # These are people's faces. The variable must precede the import; the call covers Windows.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        runtime = import_package("onnxruntime")
        content = read_bytes(path)
        runtime.disable_telemetry_events()
        # As in EmotiEffLib, the file's name determines the preprocessing.
        name = path.name.lower()
        self.mean, self.deviation = np.array([0.5, 0.5] if "mbf_" in name else IMAGENET_STATISTICS)
        default_size = 112 if re.search("mbf_|ddamfnet", name) else 260 if "b2" in name else 224
        # ONNX Runtime's errors have no narrower base class.
        with convert_errors(f"{path}: not an ONNX model of one RGB face", Exception):
            self.session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
            (self.input,) = self.session.get_inputs()
            size = self.input.shape[-1]  # a string, if that axis is dynamic
            self.size = min(size, 1024) if isinstance(size, int) else default_size
            shape = self.run_network(Image.new("RGB", (1, 1))).shape
        if shape not in ((1, 7), (1, 8), (1, 10)):
            raise InputError(f"{path}: output has shape {shape}, expected 7, 8 or 10 numbers")
        # Models of 7 emotions lack contempt. Those of 10 append valence and arousal, which we drop.
        # The suffix keeps a run from taking probabilities in place of these logits.
        self.channel_names = tuple(
            f"{emotion}_logit"
            for emotion in [*EMOTIONS][:8]
            if shape[1] > 7 or emotion != "contempt"
        )

    def run_network(self, face: Image.Image) -> ndarray:
        pixels = np.asarray(face.resize((self.size, self.size), Image.Resampling.BILINEAR)) / 255
        pixels = (pixels - self.mean) / self.deviation
        batch = pixels.transpose(2, 0, 1)[None]  # (1, 3, size, size)
        return self.session.run(None, {self.input.name: batch.astype(np.float32)})[0]

    def compute_logits(self, frame: ndarray, pose: ndarray) -> ndarray:
        face = crop_face(frame, pose)
        width = len(self.channel_names)
        return self.run_network(face)[0, :width] if face else np.full(width, np.nan)


@np.errstate(invalid="ignore")  # interpolate_frames computes, and discards, 0 / 0 at the last frame
def read_shots(video: Video, pose_model: Path, affect_model: AffectModel | None) -> dict[int, Clip]:
    """Return each shot that shows a person, by its first frame. One pass cuts; a second tracks."""
    import mediapipe

    shots = {}
    cuts = find_cuts(video.read_frames())
    indices, fps = fit_time_grid(video)
    frames = video.read_frames()
    for start, stop in pairwise([0, *cuts, len(indices)]):
        points = np.full((stop - start, 33, 3), np.nan)  # (T, J, 3): x, y, visibility
        logits = []
        # A new tracker, as the old one would smooth the previous shot's pose into this one.
        with create_tracker(pose_model) as tracker:
            for index, frame in enumerate(islice(frames, stop - start)):
                image = mediapipe.Image(mediapipe.ImageFormat.SRGB, frame)
                milliseconds = index * math.ceil(1000 / fps)  # must be whole, and must increase
                for person in tracker.detect_for_video(image, milliseconds).pose_landmarks:
                    points[index] = [(point.x, point.y, point.visibility) for point in person]
                if affect_model:
                    logits.append(affect_model.compute_logits(frame, points[index, :, :2]))
        clip = Clip(points[..., :2], fps, visibility=points[..., 2], aspect=video.aspect)
        if affect_model:
            clip.affect = np.array(logits)
            clip.channel_names["affect"] = affect_model.channel_names
        if clip.has_values("pose"):
            grid = indices[start:stop] - indices[start]
            clip.source = str(video.path)
            shots[start] = interpolate_frames(clip, grid, np.arange(0.0, len(clip)))
    # Not an error: a video that was trimmed without re-encoding also overstates its duration.
    seconds = (indices[-1] + 1) / fps
    if seconds < video.stated_seconds - 1:
        print(f"{video.path}: only {seconds:.1f} of its stated {video.stated_seconds:.1f} s decode")
    return shots


# Paths --------------------------------------------------------------------------------------------


def find_videos(source: Path) -> list[Path]:
    videos = [source] if source.is_file() else []
    if source.is_dir():
        videos = [path for path in list_files(source) if path.suffix.lower() in SUFFIXES.split()]
    if not videos:
        raise InputError(f"{source}: is neither a file nor a directory of videos ({SUFFIXES})")
    return sorted(videos)


def plan_outputs(source: Path, output_directory: Path, subject: str | None) -> dict[Path, Path]:
    """Return each video's prefix, DIR/[split/]subject/name, as the loader labels directories."""
    placeholders = {
        path: [Clip(np.zeros((1, 1, 2)), 1, name=path.stem)] for path in find_videos(source)
    }
    assign_labels(placeholders, source)
    prefixes = {}
    owners = dict[str, Path]()
    for path, (clip,) in placeholders.items():
        names = [*filter(None, [subject, clip.subject]), *clip.name.split("/")]
        directory = names.pop(0) if names[1:] else path.stem
        # The clips of training.mp4 or cmuTest.mp4 must not be read as a split.
        if find_split_word(directory):
            directory += "-video"
        prefixes[path] = Path(output_directory, clip.split or "", directory, "-".join(names))
        owner = owners.setdefault(str(prefixes[path]).casefold(), path)
        if owner != path:
            raise InputError(f"{path}: its clips would have the names of {owner}'s; rename one")
    return prefixes


def find_existing_clips(prefix: Path) -> list[Path]:
    pattern = f"{glob.escape(prefix.name)}-{'[0-9]' * 6}.npz"
    return sorted(prefix.parent.glob(pattern, case_sensitive=False))


def write_shots(shots: dict[int, Clip], prefix: Path) -> None:
    """Replace a video's clips. The old are deleted only after all the new are written."""
    with ExitStack() as stack:
        for start, clip in shots.items():
            write_clip(clip, stack.enter_context(write_atomically(f"{prefix}-{start:06}.npz")))
        for path in find_existing_clips(prefix):
            path.unlink()


def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__, "python -m sources.video")
    add = parser.add_argument
    add("source", type=Path, metavar="VIDEOS", help="a video, or a directory of videos")
    add("--out", type=Path, required=True, metavar="DIR", help="clips go to DIR/<subject>/")
    add("--pose-model", type=Path, metavar="FILE.task", help=POSE_MODEL_URL)
    add("--affect-model", type=Path, metavar="FILE.onnx", help="HSEmotion's (default: no affect)")
    add("--subject", metavar="NAME", help="all the videos show this one person")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="skip the videos that already have clips in DIR")
    add("--overwrite", action="store_true", help="replace those videos' clips")
    flags = parser.parse_args(argv)

    # All input is checked before the slow part.
    if re.search(r"^\.|[/\\:]", flags.subject or ""):
        parser.error(f"--subject must be a plain directory name, not {flags.subject!r}")
    if not flags.pose_model:
        raise InputError(f"download {POSE_MODEL_URL} and pass it as --pose-model FILE")
    prefixes = plan_outputs(flags.source, flags.out, flags.subject)
    pending = [
        path for path in prefixes if flags.overwrite or not find_existing_clips(prefixes[path])
    ]
    if len(pending) < len(prefixes) and not flags.resume:
        raise InputError(
            f"{flags.out}: has clips of these videos; pass --resume, --overwrite or another --out"
        )
    with suppress_stderr():
        affect_model = flags.affect_model and AffectModel(flags.affect_model)
        create_tracker(flags.pose_model).close()
        videos = [Video(path) for path in pending]
        print(f"tracking {len(videos)} of {len(prefixes)} video(s)")
        if not affect_model:
            print("no --affect-model: the clips will hold no affect; train --model pose on them")
        for video in videos:
            if shots := read_shots(video, flags.pose_model, affect_model):
                write_shots(shots, prefixes[video.path])
            print(f"{video.path}: {len(shots)} shot(s) with a person -> {prefixes[video.path]}-*")
    if not any(map(find_existing_clips, prefixes.values())):
        raise InputError(f"{flags.source}: no person detected in any frame; wrote nothing")


if __name__ == "__main__":
    run_command(main)
