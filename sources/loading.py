"""From a path to clips: find the files, read each by its format, and label them by directory."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from sources import files, preprocessing, skeleton
from sources.clip import (
    NO_OPTIONS,
    PROTOCOLS,
    Clip,
    ReadOptions,
    build_clip,
    get_cue_geometry,
    load_arrays,
    write_clip,
)
from sources.files import InputError, NoRecordingError

SIMULATORS = {
    "simulated-walkers": "walkers.simulate_walkers",
    "simulated-talkers": "talkers.simulate_talkers",
}
READERS = {  # all other kinds are arrays
    "bvh": "bvh.read_bvh",
    "amc": "amc.read_amc",
    "csv": "landmarks.read_landmarks",
    "eyenavgs": "eyenavgs.read_eyenavgs",
    "gazemotion": "gazemotion.read_gazemotion",
    "benchmark": "benchmarks.read_benchmark",
    "vr_objects": "vr_objects.read_vr_objects",
    "output": "loading.read_forecast",
}
SUFFIXES = (".npz", ".npy", ".bvh", ".amc", ".csv")
SIMULATED_MARKER = "SIMULATED.txt"
SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(ing|val)?)|(?P<val>val(id(ation|ate)?)?)"
    r"|(?P<test>test(s|ing)?|eval(uation)?|holdout))(?:[-_ ]?(?:set|data))?(?![a-z])"
)


def read_clips(
    data: str | Path,
    options: ReadOptions = NO_OPTIONS,
    readings: dict[str, ReadOptions] | None = None,
) -> list[Clip]:
    """Read a file, a directory laid out as [split/][subject/]file, or a simulator's clips.

    A run passes its `readings`, the default options of each format, and checks the clips itself.
    """
    if is_simulator(data):
        return run_simulator(str(data))
    if not data:
        raise InputError("the data's path is empty; name a file or a directory")
    root = Path(data)
    clips_by_path = {}
    errors = {}
    kinds = find_recordings(root)
    has_raw_files = False
    for path, kind in sorted(kinds.items(), key=lambda item: item[1] == "clip"):
        # Among other files, what motioncue wrote is already in metres with z up.
        is_final = kind == "clip" and has_raw_files
        given = ReadOptions(drop_joints=options.drop_joints) if is_final else options
        try:
            merged = (readings or {}).get(kind, NO_OPTIONS) | given
            clips_by_path[path] = read_file(path, kind, merged, is_checked=readings is None)
            has_raw_files |= kind != "clip"
        except InputError as error:
            if path == root or not is_unrelated_file(path, error):
                raise
            errors[path] = error
    clips = [clip for file_clips in clips_by_path.values() for clip in file_clips]
    suffixes = {path.suffix.lower() for path in clips_by_path}
    for path, cause in errors.items():
        # An index.csv among BVH files is harmless. Among CSV files it may have lost its header.
        is_valid = isinstance(cause, NoRecordingError)
        if not clips or (not is_valid and path.suffix.lower() in suffixes):
            raise InputError(f"{cause}; if it is no recording, move it out of the directory")
        reason = str(cause).removeprefix(f"{path}: ") if is_valid else path.name
        clips[0].notes = [*clips[0].notes, f"files skipped ({reason})"]
    if root not in kinds:
        assign_labels(clips_by_path, root)
    if len({clip.joints for clip in clips}) > 1:
        clips = import_function("bvh.unify_end_sites")(clips)
    unify_metadata(clips)
    return sorted(clips, key=lambda clip: f"{clip.label}.npz")


def import_function(name: str) -> Any:
    """Import a reader or a simulator only when it is needed."""
    module, function = name.split(".")
    return getattr(import_module(f"sources.{module}"), function)


def find_recordings(root: Path) -> dict[Path, str]:
    """Return the file `root`, or the recordings below the directory, each with its format."""
    if not root.exists():
        raise InputError(f"{root}: no such file or directory")
    if not root.is_dir():
        return {root: detect_format(root)}
    if import_function("vr_objects.find_sessions")(root):
        return {root: "vr_objects"}
    paths = (path for path in files.list_files(root) if path.suffix.lower() in SUFFIXES)
    kinds = {path: detect_format(path) for path in paths}
    # The arrays beside MoGaze's and GIMO's poses are their gaze, angles and objects.
    ignored = {("npy", path.parent) for path, kind in kinds.items() if kind == "gazemotion"}
    kinds = {
        path: kind
        for path, kind in kinds.items()
        if kind != "output" and (kind, path.parent) not in ignored
    }
    if not kinds:
        raise InputError(f"{root}: no recordings in this directory ({', '.join(SUFFIXES)})")
    return kinds


def detect_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: unknown format; expected {', '.join(SUFFIXES)} (docs/data.md)")
    if path.name.endswith("_pose_xyz.npy"):
        return "gazemotion"
    text = files.read_text(path) if suffix == ".csv" else ""
    if text.startswith('"data",'):
        return "output"
    if text.startswith(("ViewIndex,", "Scene_Name,Quaternion,")):  # a trace, or its settings
        return "eyenavgs"
    keys = files.list_archive_keys(path) if suffix == ".npz" else []
    if "positions_3d" in keys:
        return "benchmark"
    if "futures" in keys and "pose" not in keys:
        return "output"
    return "clip" if "protocol" in keys else suffix[1:]


def is_unrelated_file(path: Path, error: InputError) -> bool:
    """Whether a refused file in a directory may be something other than a recording."""
    if path.suffix.lower() == ".npz":
        return not {"pose", "positions_3d"} & set(files.list_archive_keys(path))
    unrelated = NoRecordingError, import_function("csv_parser.NoHeaderError")
    return isinstance(error, unrelated) or detect_format(path) == "npy"


def read_file(path: Path, kind: str, options: ReadOptions, is_checked: bool = True) -> list[Clip]:
    """Read one file, apply --drop-joints and --floor, and check the result."""
    clips = import_function(READERS.get(kind, "loading.read_arrays"))(path, options)
    for clip in clips:
        clip.kind = kind
        clip.directories = (path.absolute().parent.name,)
        if kind == "output":  # a forecast is in its run's units
            break
        clip.options = options
        if options.drop_joints:
            remove_joints(clip, options.drop_joints)
        if options.floor:
            has_floor = clip.is_3d and not PROTOCOLS[clip.protocol].rooted
            clip.require(has_floor, "--floor needs 3D poses that are not root-centred")
            shift = np.array([0, 0, options.floor], np.float32)
            clip.pose = clip.pose - shift
            clip.extras |= {key: clip.extras[key] - shift for key in clip.list_keys("point")}
        if is_checked and kind != "benchmark":
            preprocessing.check_clip(clip)
    return clips


def remove_joints(clip: Clip, drop_joints: str) -> None:
    """Apply --drop-joints in place. A joint's parent becomes its nearest remaining ancestor."""
    indices = list(map(str, range(clip.pose.shape[1])))
    names = [name.casefold() for name in clip.joints or indices]
    words = set(map(str.strip, drop_joints.casefold().split(",")))
    kept = [int(index) for index, name in zip(indices, names) if not words & {index, name}]
    # A table may lack a landmark that the others of its data set have.
    unknown = words.difference(names, indices, skeleton.MEDIAPIPE_JOINTS * (clip.kind == "csv"))
    cause = f"--drop-joints {drop_joints} must name some, but not all, of {', '.join(names)}"
    clip.require(kept and not unknown, cause)
    if clip.parents:
        clip.parents = skeleton.link_joints(kept, dict(enumerate(clip.parents)))
    if clip.visibility is not None:
        clip.visibility = clip.visibility[:, kept]
    clip.joints = clip.joints and tuple(clip.joints[index] for index in kept)
    clip.pose = clip.pose.take(kept, axis=1)


def unify_metadata(clips: list[Clip]) -> None:
    """Refuse clips that differ in skeleton, protocol or affect. Share the names that some omit."""
    first: dict[str, tuple[Clip, Any]] = {}
    for clip in clips:
        properties = {
            "(joints, coordinates)": clip.pose.shape[1:],
            "joints": clip.joints,
            "parents": clip.parents,
            "affect width": None if clip.affect is None else clip.affect.shape[1],
            "protocol": clip.protocol,
        } | {f"{key}_names": names for key, names in clip.channel_names.items()}
        for name, value in properties.items():
            if value is None:
                continue
            other, expected = first.setdefault(name, (clip, value))
            if value != expected:
                values = f": {value} against {expected}" if len(str(value)) < 100 else ""
                raise InputError(f"{clip.source} and {other.source} differ in {name}{values}")
    for name in first.keys() & {"joints", "parents"}:
        for clip in clips:
            setattr(clip, name, first[name][1])


# Arrays -------------------------------------------------------------------------------------------


def read_arrays(path: Path, options: ReadOptions) -> list[Clip]:
    """Read an .npz clip, or an .npy array of poses."""
    is_npy = path.suffix.lower() == ".npy"
    arrays = {"pose": files.load_array(path)} if is_npy else load_arrays(path)
    pose = arrays.get("pose", np.zeros(0))
    if is_npy and pose.ndim == 2:  # (T, J * C), if only one C is possible
        width = pose.shape[1]
        layout = skeleton.LAYOUTS.get(options.layout or "")
        counts = [len(layout[0])] if layout else range(4, width)
        sizes = [size for size in (2, 3) if width / size in counts]
        if len(sizes) == 1:
            pose = arrays["pose"] = pose.reshape(len(pose), width // sizes[0], sizes[0])
    if pose.ndim == 3 and pose.shape[2] in (3, 4) and pose.dtype.kind in "fiu":
        if options.image_size:  # after x and y comes a depth, a confidence, or both
            arrays["pose"], last = pose[..., :2], pose[..., -1]
            values = last[np.isfinite(last) & (last != -1)]
            if np.isin(values, (0, 1, 2)).all() and 2 in values:  # COCO: absent, hidden, visible
                arrays["visibility"] = last == 2
            elif (values >= 0).all() and (values > 0.5).any():
                arrays["visibility"] = last.clip(0, 1)
        elif pose.shape[2] == 4:
            raise InputError(f"{path}: pose has 4 coordinates; pass {preprocessing.IMAGE_HINT}")
    clip = build_clip(arrays, path, options.fps)
    if options.layout in skeleton.LAYOUTS and all(map(str.isdigit, clip.joints or ())):
        clip.joints, clip.parents = skeleton.LAYOUTS[options.layout]
        count = clip.pose.shape[1]
        expected = len(clip.joints)
        clip.require(count == expected, f"has {count} joints, but this --layout has {expected}")
    return [convert_units(clip, options)]


def convert_units(clip: Clip, options: ReadOptions) -> Clip:
    """Apply --scale, --image-size and --up to the pose, and to the cues in its coordinates."""
    clip.pose = preprocessing.mask_lost_points(clip.pose)  # before the sentinels are transformed
    points = ["pose", *clip.list_keys("point")]
    directions = clip.list_keys("direction")
    streams = clip.get_streams()
    keys = points + directions
    up = options.up
    if options.scale:  # long directions too, so that points in their place are seen in metres
        scaled = [key for key in keys if key in points or (abs(streams[key]) > 2).any()]
        streams |= {key: streams[key] * options.scale for key in scaled}
    if clip.is_3d:
        clip.is_z_up = up == "z"
        if up and up != "z":
            streams |= {key: streams[key] @ skeleton.get_up_rotation(up) for key in keys}
    else:
        if size := options.image_size:
            clip.aspect = clip.aspect or size[0] / size[1]
            if skeleton.measure_body_size(streams["pose"]) > preprocessing.MAX_POINTS_SIZE:
                streams |= {key: streams[key] / size for key in keys}  # they are pixels
        clip.require(up in (None, "y", "-y"), f"--up {up}: an image has only y or -y up")
        if up == "y":
            streams |= {key: streams[key] * [1, -1] + [0, key in points] for key in keys}
    clip = clip.replace_streams(streams)
    for key in streams:
        if get_cue_geometry(key) == "direction":
            streams[key] = preprocessing.normalize_directions(clip, key)
    return clip.replace_streams(streams)


def read_forecast(path: Path, options: ReadOptions) -> list[Clip]:
    """Read a saved forecast as its past and its first future, so that it can be continued."""
    arrays = load_arrays(path)
    futures = arrays.pop("futures", np.zeros(0))
    if futures.ndim != 4 or not futures.size or "past" not in arrays:
        raise InputError(f"{path}: does not hold one forecast; sample.py --out saves one")
    past = build_clip(arrays | {"pose": arrays["past"]}, path, options.fps)
    future = Clip(futures[0], past.fps, source=str(path)).pose  # (F, J, C)
    past.require(future.shape[1:] == past.pose.shape[1:], "futures and past differ in shape")
    # A direction keeps its last angle to the hips. Any other cue of a forecast is unknown.
    left, right = skeleton.find_hip_pair(future, past.joints)
    poses = np.concatenate([past.pose[-1:], future])
    heading = np.angle((poses[:, left, :2] - poses[:, right, :2]) @ [1, 1j])
    streams = {}
    for key, values in past.get_streams().items():
        rows = future if key == "pose" else values[[-1] * len(future)]
        if get_cue_geometry(key) == "direction":
            rotated = rows[:, :2] @ [1, 1j] * np.exp(1j * (heading[1:] - heading[0]))
            rows[:, 0], rows[:, 1] = rotated.real, rotated.imag
        elif key in past.list_cues():
            rows[:] = np.nan
        streams[key] = np.concatenate([values, rows])
    return [past.replace_streams(streams)]


# Directory layouts --------------------------------------------------------------------------------


def count_shared_levels(paths: Iterable[tuple[str, ...]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths))))


def find_split_word(name: str) -> re.Match[str] | None:
    return SPLIT_WORD.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())  # cmuTest too


def find_split_directories(paths: list[tuple[str, ...]], shared_count: int) -> dict[str, str]:
    """Map directory names to splits. One person's `training` or `balance_test` is not a split."""
    splits = {}
    remainders = {}
    counterparts = defaultdict(set)
    for name in {name for path in paths for name in path if not name.endswith("-video")}:
        if word := find_split_word(name):
            splits[name] = str(word.lastgroup)
            remainders[name] = word.string.replace(word[0], "")
            counterparts[remainders[name]].add(splits[name])
    top = {path[shared_count] for path in paths if path[shared_count:]}
    accepted = {
        name
        for name, remainder in remainders.items()
        if len(counterparts[remainder]) > 1
        or (name in paths[0][:shared_count] and not remainder)
        or (name in top and name.lower() in ("train", "val", "valid", "validation", "test"))
    }
    candidates = top & splits.keys()
    is_supported = accepted & top or 2 * len(candidates) > len(top)
    if is_supported and len({splits[name] for name in candidates}) > 1:
        accepted |= candidates  # train_80 and test_20
    return {name: splits[name] for name in accepted}


def assign_labels(clips_by_path: dict[Path, list[Clip]], root: Path) -> None:
    """Give each file's clips the split, the subject and the name that its directories state."""
    paths = {path: path.parts[len(root.parts) : -1] for path in clips_by_path}
    for path, clips in clips_by_path.items():  # EyeNavGS has a scene that is called "train"
        if clips[0].kind == "eyenavgs" and path.stem.endswith(f"_{path.parent.name}"):
            paths[path] = paths[path][:-1]
    shared_count = count_shared_levels(paths.values())
    split_names = find_split_directories(list(paths.values()), shared_count)
    remainders = dict(paths)
    splits = {}
    for path, names in paths.items():
        if depths := [depth for depth, name in enumerate(names) if name in split_names]:
            # In test/ana/training the first word is the split, unless it holds all the files.
            depth = next((depth for depth in depths if depth >= shared_count), depths[0])
            above, below = names[shared_count:depth], names[depth + 1 :]
            splits[path] = split_names[names[depth]]
            remainders[path] = (*below[:1], *above, *below[1:])  # cmu/train/ana, or ana/train
    # Strip the common prefix, except that train/ana/may and test/ana/june are both Ana's.
    is_nested = len(set(remainders.values())) > 1 and len(set(splits.values())) < 2
    prefix_count = count_shared_levels(remainders.values()) if is_nested else 0
    root_name = root.resolve().name
    for path, clips in clips_by_path.items():
        names = remainders[path][prefix_count:]
        for clip in clips:
            clip.split = splits.get(path, clip.split)
            clip.directories = (root_name, *paths[path])
            if names and not clip.subject:  # a subject that the format states takes precedence
                clip.subject = names[0]
                clip.name = "/".join([*names[1:], clip.name])


def write_clips(
    clips: list[Clip], output_directory: str | Path, is_simulated: bool = False
) -> None:
    """Write a directory that `read_clips` turns into the same clips, subjects and splits."""
    target = Path(output_directory)
    if target.is_file() or any(target.glob("[!.]*")):
        raise InputError(f"{target}: exists and is not an empty directory; choose another --out")
    counts = Counter(clip.label.casefold() for clip in clips)  # some file systems ignore case
    with files.write_atomically(target) as temporary:
        for clip in clips:
            is_valid = counts[clip.label.casefold()] == 1 and ".." not in Path(clip.label).parts
            clip.require(is_valid, f"its name {clip.label} is not unique or not valid; rename it")
            write_clip(clip, temporary / f"{clip.label}.npz")
        if is_simulated:
            notice = b"These clips are simulated. Nobody was recorded.\n"
            (temporary / SIMULATED_MARKER).write_bytes(notice)


# Simulators ---------------------------------------------------------------------------------------


def is_simulator(data: str | Path) -> bool:
    return str(data).partition(":")[0] in SIMULATORS


def is_marked_simulated(data: str | Path) -> bool:
    parents = (Path(data).resolve() / SIMULATED_MARKER).parents
    return is_simulator(data) or any((parent / SIMULATED_MARKER).is_file() for parent in parents)


def get_data_name(data: str | Path) -> str:
    """Return a name for titles, which always says if the data are simulated."""
    if is_simulator(data):
        return str(data).replace("-", " ").replace(":", ", cue strength ")
    name = "".join(letter if letter.isprintable() else "?" for letter in Path(data).resolve().name)
    return f"{name} (simulated)" if is_marked_simulated(data) else name


def run_simulator(data: str) -> list[Clip]:
    """`data` is a simulator's name, and may end in its cue's strength: simulated-talkers:0.5."""
    name, _, text = data.partition(":")
    with files.convert_errors(f"{data}: the cue's strength must be from 0 to 1", ValueError):
        strength = float(text or 1)
    clips = import_function(SIMULATORS[name])(strength)
    for clip in clips:
        clip.kind = "simulated"
    return clips
