"""What a run remembers of its data, and every decision about data that are given to a run.

Axes: T frames, H observed frames, J joints, C coordinates, A channels of a cue.
"""

import base64
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, chain, combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from sources import loading, preprocessing, skeleton
from sources import splits as splitting
from sources.clip import (
    NO_OPTIONS,
    PROTOCOLS,
    SPLITS,
    Clip,
    ReadOptions,
    classify_cue,
    get_cue_geometry,
    stack_samples,
)
from sources.duplicates import compute_fingerprint, find_copies, group_copies
from sources.files import InputError
from sources.preprocessing import clean_clip, fill_gaps, match_aspect
from sources.splits import GENERIC_NAME, Splits, normalize_name

type Split = dict[str, list[tuple[Any, ...]]]  # each split's entries, as plain tuples
type Statistics = dict[str, Any]

PLANTED = "planted"  # replaces `cue_digest` where a positive control has made the cue up
SIZE_MARGIN = {3: 2, 2: 10}  # the factor beyond the training sizes; inches for cm would be 2.54
DISTANCE_MARGIN = 10  # the factor beyond the training distances of a point cue from the root
FLOOR_MARGIN = 0.3  # metres beyond the training heights of the lowest joint
LEGACY_DEFAULTS = {  # how formats 1 and 2 read these files
    "eyenavgs": ReadOptions(layout="headset"),
    "csv": ReadOptions(layout="mediapipe"),
    "amc": ReadOptions(fps=120),
}
# They also inferred some options from the values. One of these makes them explicit.
LEGACY_OPTIONS: list[dict[str, Any]] = [
    *({"up": up} for up in ("z", "y", "-y")),
    *({"image_size": size} for size in ((1, 1), None)),
    {"fps": None},
]


class Entry(NamedTuple):
    """One piece of a recording. Format 1 stored only the first three fields."""

    label: str
    digest: str
    length: int
    offset: int | None = None
    cue_digest: str = ""
    fingerprint: str = ""  # float16 in base 64

    def decode_fingerprint(self) -> ndarray:
        return np.frombuffer(base64.b64decode(self.fingerprint), "<f2").reshape(-1, 2)

    def matches_fingerprint(self, piece: Clip) -> bool:
        stored = self.decode_fingerprint()  # empty in format 1, and for simulated clips
        return not stored.size or np.allclose(compute_fingerprint(piece.pose), stored, 3e-3, 1e-4)

    def parse_label(self) -> dict[str, Any]:
        *parts, name = self.label.split("/")
        split = parts.pop(0) if parts and parts[0] in SPLITS else None
        return {"split": split, "subject": "".join(parts[:1]), "name": "/".join([*parts[1:], name])}


def create_entry(piece: Clip) -> tuple[Any, ...]:
    content = b"" if piece.kind == "simulated" else compute_fingerprint(piece.pose).tobytes()
    text = base64.b64encode(content).decode()
    return piece.label, piece.digest, len(piece), piece.offset, piece.cue_digest, text


def list_entries(split: Split, names: tuple[str, ...] = SPLITS) -> list[Entry]:
    return [Entry(*fields) for name in names for fields in split[name]]


def cut_entries(clip: Clip, entries: list[Entry]) -> list[Clip]:
    """Return one recording's piece for each of its entries, or [] if it does not hold them all."""
    pieces = clean_clip(clip, Counter())
    results = []
    offsets = [entry.offset for entry in entries]
    # Format 1 has no offsets. There, a piece is one entry, or was cut into train, val and test in
    # that order, and the longest pieces were cut first.
    for piece in sorted(pieces, key=len, reverse=True):
        free = [index for index, offset in enumerate(offsets) if offset is None]
        for indices in (each for count in (3, 2, 1) for each in combinations(free, count)):
            *starts, stop = accumulate((entries[i].length for i in indices), initial=piece.offset)
            if stop == piece.offset + len(piece):
                for index, start in zip(indices, starts):
                    offsets[index] = start
                break
    for (entry, offset), piece in product(zip(entries, offsets), pieces):
        if offset is not None and 0 <= offset - piece.offset <= len(piece) - entry.length:
            results.append(piece[offset - piece.offset :][: entry.length])
            vars(results[-1]).update(entry.parse_label(), offset=offset)
    return results if len(results) == len(entries) else []


def measure_statistics(clips: list[Clip]) -> Statistics:
    """Measure what `DataRecord.compare_clip` and `check_cue` compare, as plain values."""
    samples = stack_samples(clips)  # (N, 8, J, C)
    poses = np.concatenate(samples)
    is_3d = clips[0].is_3d
    statistics = {key: getattr(clips[0], key) for key in ("joints", "parents", "protocol")}
    statistics["aspect"] = max(clip.aspect or 0 for clip in clips)
    statistics |= {"shape": poses.shape[1:], "size": get_range(skeleton.compute_sizes(poses))}
    if is_3d:
        lowest = [clip.pose[::5, :, 2].min(axis=1) for clip in clips]
        statistics["floor"] = get_range(np.concatenate(lowest))
    if poses.shape[1] >= skeleton.MIN_BODY_JOINTS:
        # Each is kept only if the run's own data pass: some have people lying down, or both hands.
        heights = np.median(poses[..., -1], axis=0) * (1 if is_3d else -1)
        frames = skeleton.subsample_frames(poses, 500)[:, None]
        if np.mean([skeleton.find_up_axis(frame, heights) != "z" for frame in frames]) < 0.01:
            statistics["heights"] = heights.tolist()
        tetrahedra = skeleton.find_tetrahedra(poses).tolist() if is_3d else None
        if tetrahedra and not skeleton.is_mirrored(samples, tetrahedra).any():
            statistics["tetrahedra"] = tetrahedra
    arrays = defaultdict(list)
    names = dict[str, Any]()
    for clip in clips:
        names |= clip.channel_names
        for key in clip.list_cues():
            arrays[key, clip.get_streams()[key].shape[1]].append(get_compared_values(clip, key))
    cues = statistics["cues"] = {}
    for (key, width), parts in reversed(arrays.items()):
        values = np.vstack(parts)
        cues[key] = {
            "width": width,
            "names": names.get(key),
            "range": get_range(values),
            # Logits of several channels are almost never all between 0 and 1.
            "has_unit_rows": bool((abs(values - 0.5) <= 0.5).all(axis=1).mean() > 0.01),
        }
    return statistics


def get_compared_values(clip: Clip, key: str) -> ndarray:
    """Return the cue (T, A) or, as a point's origin is arbitrary, its distances from the root."""
    if get_cue_geometry(key) == "point":
        return preprocessing.measure_point_distances(clip, key)[:, None]
    return clip.get_streams()[key]


def get_range(values: ndarray) -> list[float]:
    return [float(np.nanmin(values)), float(np.nanmax(values))]


def check_cue_range(clip: Clip, key: str, expected: Statistics) -> None:
    """Refuse a cue that seems to be in another unit than the `expected` one."""
    values = get_compared_values(clip, key)
    low, high = expected["range"]
    least, most = get_range(values)
    quantity = key
    hint = "convert it (logits or probabilities?), or score with --cue none"
    if get_cue_geometry(key) == "point":
        quantity = f"{key}'s distance from the root"
        hint = preprocessing.POINT_HINT
        is_valid = low / DISTANCE_MARGIN < np.median(values) < high * DISTANCE_MARGIN
    elif low > -0.05 and high < 1.05:  # probabilities
        is_valid = least > -0.25 and most < 1.25
    else:
        is_in_unit_range = 0 <= least < most <= 1 and not expected["has_unit_rows"]
        is_probability = classify_cue(values) == 1 or is_in_unit_range
        is_valid = 2 * low - high <= least and most <= 2 * high - low and not is_probability
    clip.require(
        is_valid,
        f"its {quantity} ranges from {least:.3g} to {most:.3g}, and the run's from {low:.3g} to "
        f"{high:.3g}; {hint}",
    )


@dataclass
class DataRecord:
    data: str  # the path, or a simulator's name
    split: Split
    inherited: list[Split]  # of the runs that this one was initialised from
    readings: dict[str, ReadOptions]  # by format
    statistics: Statistics

    @classmethod
    def from_splits(cls, splits: Splits, data: str, parent: DataRecord | None = None) -> DataRecord:
        """Record `splits`. With a `parent`, first remove from them what its lineage has seen."""
        pieces = list(chain(*splits.clips.values()))
        ancestors = []
        readings = {piece.kind: piece.options for piece in pieces}
        if parent:
            parent.remove_leaked_clips(splits, pieces, data)
            ancestors = [parent.split, *parent.inherited]
            readings = parent.readings | readings
            # Validation on what an ancestor was trained on would always favour its weights.
            trained = {entry[1] for split in ancestors for entry in split["train"]}
            trained -= {clip.digest for clip in splits.clips["train"]}  # unless split by time
            splits.clips["val"] = [c for c in splits.clips["val"] if c.digest not in trained]
        split = {name: list(map(create_entry, clips)) for name, clips in splits.clips.items()}
        return cls(str(data), split, ancestors, readings, measure_statistics(pieces))

    def to_checkpoint(self) -> dict[str, Any]:
        readings = {kind: asdict(options) for kind, options in self.readings.items()}
        return {
            "split": self.split,
            "inherited": self.inherited,
            "statistics": self.statistics,
            "readings": readings,
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> DataRecord:
        settings = checkpoint["settings"]
        stored = checkpoint.get("readings") or {}
        readings = {kind: ReadOptions(**values) for kind, values in stored.items()}
        statistics = checkpoint.get("statistics")
        if not statistics:  # formats 1 and 2
            body = checkpoint["body"]
            statistics = {key: body.get(key) for key in ("parents", "protocol", "aspect")} | {
                "shape": (body["joints"], body["coordinates"]),
                "joints": body["names"],
                "size": [body["size"] / 2, body["size"] * 2],
                "cues": {body["cue_key"]: {"width": body["cue_dim"]}},
                "is_legacy": True,
            }
            if not stored or "unknown" in stored:  # format 1 did not say what --scale was for
                rate = ReadOptions(fps=settings["fps"])
                readings = dict.fromkeys(("npz", "clip", "csv"), rate)
                readings["bvh"] = readings["unknown"] = replace(rate, scale=settings["scale"])
            for kind, defaults in LEGACY_DEFAULTS.items():
                readings[kind] = defaults | readings.get(kind, NO_OPTIONS)
        inherited = checkpoint.get("inherited", [])
        return cls(settings["data"], checkpoint["split"], inherited, readings, statistics)

    def upgrade_legacy(self, data: str, options: ReadOptions = NO_OPTIONS) -> None:
        """Complete a record of format 1 or 2 from `data`, if they are its own."""
        if not self.statistics.get("is_legacy"):
            return
        stored = self.readings
        for changes in [{}, {"scale": stored.get("unknown", NO_OPTIONS).scale}, *LEGACY_OPTIONS]:
            self.readings = {kind: replace(each, **changes) for kind, each in stored.items()}
            with suppress(InputError):
                pieces = self.find_pieces(self.read_unchecked(data, options), data)
                self.statistics = measure_statistics(list(chain(*pieces.values())))
                return
        self.readings = stored

    # Reading --------------------------------------------------------------------------------------

    def read_unchecked(self, data: str | Path, options: ReadOptions) -> list[Clip]:
        """Read with the remembered options, and give the run's own recordings their digests."""
        arrays = self.readings.get("npz") or self.readings.get("npy", NO_OPTIONS)
        clips = loading.read_clips(data, options, {"npz": arrays, "npy": arrays} | self.readings)
        joints = self.statistics["joints"]
        if clips[0].kind == "bvh" and joints:
            match = loading.import_function("bvh.match_end_sites")
            clips = [match(clip, joints, self.statistics["parents"]) for clip in clips]
        splitting.set_digests(clips)
        # Computed poses differ between CPUs in their last digits, and then so do their hashes.
        # Such a recording is recognised by its label, its lengths and its fingerprints.
        recordings = {frozenset(each[0].label.split("/")): each for each in self.list_recordings()}
        for clip in (clip for clip in clips if clip.kind not in ("npz", "npy", "clip")):
            entries = recordings.get(frozenset(clip.label.split("/")))
            if entries and clip.digest != entries[0].digest:
                pieces = cut_entries(clip, entries)
                if pieces and all(map(Entry.matches_fingerprint, entries, pieces)):
                    clip.digest = entries[0].digest
                    clip.cue_digest = entries[0].cue_digest
        return clips

    def list_recordings(self) -> list[list[Entry]]:
        recordings = defaultdict(list)
        for entry in list_entries(self.split):
            recordings[entry.label, entry.digest].append(entry)
        return list(recordings.values())

    def read_clips(self, data: str | Path, options: ReadOptions = NO_OPTIONS) -> list[Clip]:
        """Read recordings as the run's own were read, and refuse new ones that are unlike them."""
        self.upgrade_legacy(self.data)
        clips = self.read_unchecked(data, options)
        for clip in self.list_new(clips):
            self.compare_clip(clip)
            if "heights" not in self.statistics:  # then only the file itself can show its up axis
                preprocessing.check_clip(clip)
            if clip.options.image_size and not options.image_size:
                cause = "lies well outside the run's image; pass its own --image-size"
                clip.require((clip.pose[..., 0] > 1.1).mean() < 0.1, cause)
        return [match_aspect(clip, self.statistics["aspect"]) for clip in clips]

    def list_new(self, clips: list[Clip]) -> list[Clip]:
        digests = {entry.digest for entry in list_entries(self.split)}
        return [clip for clip in clips if clip.digest not in digests]

    def compare_clip(self, clip: Clip) -> None:
        """Refuse a clip whose skeleton, size, up axis, floor or handedness is not the run's."""
        expected = self.statistics
        shape = clip.pose.shape[1:]
        cause = "has {} joints in {}D, but the run was trained on {} in {}D; see --drop-joints, "
        cause = cause.format(*shape, *expected["shape"]) + "--image-size and --up"
        clip.require(shape == expected["shape"], cause)
        for key in ("joints", "parents"):
            pairs = zip(getattr(clip, key) or (), expected[key] or ())
            for index, (value, trained) in enumerate(pairs):
                clip.require(value == trained, f"{key}[{index}] is {value}, expected {trained}")
        if PROTOCOLS[expected["protocol"]].rooted:
            cause = f"the run's protocol, {expected['protocol']}, subtracts joint 0 from every pose"
            clip.require(not np.nan_to_num(clip.pose[:, 0]).any(), cause)
        poses, joints = skeleton.select_tracked(clip.pose, 8)
        if len(joints) < shape[0]:  # a joint that is never tracked is reported when cutting
            return
        size = skeleton.compute_sizes(poses).mean()
        low, high = expected["size"]
        units = "metres; see --scale" if shape[1] == 3 else "image units; see --image-size"
        clip.require(
            low / SIZE_MARGIN[shape[1]] <= size <= high * SIZE_MARGIN[shape[1]],
            f"its body size is {size:.3g}, and the run's are {low:.3g} to {high:.3g} {units}",
        )
        if "heights" in expected:
            preprocessing.check_up_axis(clip, poses, np.array(expected["heights"]))
        if "floor" in expected:
            lowest = np.sort(poses[..., 2].min(axis=1))[len(poses) // 2]  # the median
            low, high = expected["floor"]
            clip.require(
                low - FLOOR_MARGIN < lowest < high + FLOOR_MARGIN,
                f"its floor is at another height: its lowest joint has z = {lowest:.2f} m, and the "
                f"run's have {low:.2f} to {high:.2f} m; see --floor",
            )
        if "tetrahedra" in expected:
            cause = f"its handedness is not the run's: {preprocessing.MIRROR_HINT}"
            clip.require(not skeleton.is_mirrored(poses, expected["tetrahedra"]), cause)

    def check_cue(self, clips: list[Clip], key: str, trained_key: str) -> None:
        """Refuse the cue `key` if its width, channel names or range are not `trained_key`'s."""
        expected = self.statistics["cues"].get(trained_key)
        for clip in (clip for clip in clips if expected and clip.has_values(key)):
            width = clip.get_streams()[key].shape[1]
            cause = f"has {key} of width {width}, but the run reads {expected['width']}"
            clip.require(width == expected["width"], cause)
            names = clip.channel_names.get(key)
            if names and expected.get("names"):
                actual, trained = (",".join(each).casefold() for each in (names, expected["names"]))
                clip.require(actual == trained, f"has {key} {actual}, but the run reads {trained}")
            if "range" in expected and get_cue_geometry(key) != "direction":
                check_cue_range(clip, key, expected)

    def prepare_window(
        self, past: ndarray, cue: Any, key: str | None, observe: int, is_z_up: bool
    ) -> tuple[ndarray, ndarray]:
        """Check arrays (T, J, C) and (T, A) as a file is checked. Return their last H frames."""
        self.upgrade_legacy(self.data)
        self.statistics.pop("is_legacy", None)  # one attempt, as this is called in loops
        protocol = PROTOCOLS[self.statistics["protocol"]]
        extras = {key: cue} if key else {}
        clip = Clip(past, protocol.fps, extras=extras, source="forecast", is_z_up=is_z_up)
        clip.pose = preprocessing.mask_lost_points(clip.pose)
        clip.joints = clip.parents = None
        try:
            self.compare_clip(clip)
        except InputError as error:  # the flags are for files
            text = re.sub("pass --up.*", "rotate it, or pass is_z_up=True", str(error))
            raise InputError(text.partition("; see --")[0]) from None
        pose = fill_gaps(clip.pose, protocol.fps)[-observe:]
        is_tracked = len(pose) == observe and not np.isnan(pose).any()
        clip.require(is_tracked, f"past must end in {observe} tracked frames")
        has_jump = protocol.cut_at_jumps and len(preprocessing.find_jumps(pose, protocol.fps))
        clip.require(not has_jump, f"the body jumps within the last {observe} frames of past")
        if not key:
            return pose, np.zeros((observe, 0), np.float32)
        self.check_cue([clip], key, key)
        cue = clip.get_streams()[key]
        if get_cue_geometry(key) == "direction":
            cue = preprocessing.normalize_directions(clip, key)
        return pose, fill_gaps(cue, protocol.fps)[-observe:]

    # Splits ---------------------------------------------------------------------------------------

    def find_pieces(self, clips: list[Clip], data: str) -> dict[str, list[Clip]]:
        """Return the recorded pieces in order. A recording is known by its poses, not its name."""
        by_digest = defaultdict(list)
        pieces = {}
        for clip in clips:
            by_digest[clip.digest].append(clip)
        for entries in self.list_recordings():
            label, digest, _, _, expected, _ = entries[0]
            if expected == PLANTED:
                raise InputError(f"{data}: the run's cue was planted; only its table can score it")
            for clip in by_digest[digest]:
                is_same = expected in ("", clip.cue_digest) or clip.kind == "simulated"
                if is_same or expected in splitting.list_cue_digests(clip):
                    pieces[label, digest] = cut_entries(clip, entries)
                    break
            if not pieces.get((label, digest)):
                change = "has other cues or another rate"
                change = change if by_digest[digest] else "is gone or has changed"
                raise InputError(f"{data}: the clip {label} {change} since the run was trained")
        aspect = self.statistics["aspect"]
        return {
            name: [match_aspect(pieces[e[:2]].pop(0), aspect) for e in self.split[name]]
            for name in SPLITS
        }

    def restore_splits(self, data: str, options: ReadOptions, observe: int, horizon: int) -> Splits:
        """Return the recorded splits from `data`, whatever has been added or renamed since."""
        if not loading.is_simulator(data) and not Path(data).exists():
            raise InputError(f"{data}: the run's data are no longer there; say where with --data")
        self.upgrade_legacy(data, options)
        clips = self.read_unchecked(data, options)
        splits = Splits(self.find_pieces(clips, data), observe, horizon, "as the run recorded it")
        self.readings |= {clip.kind: clip.options for clip in clips}
        if len(self.split["train"][0]) == 3:  # format 1 let copies cross its split
            train, val, test = splits.clips.values()
            labels = {clip.label for clip in train + val}  # a split by time has them on both sides
            copies = find_copies(train + val, [clip for clip in test if clip.label not in labels])
            drop_test_clips(splits, copies, data)
        return splits

    def load_test_clips(
        self, data: str | None, options: ReadOptions, observe: int, horizon: int
    ) -> list[Clip]:
        """Return the recorded test split, or that of other `data` less what the run has seen."""
        if data is None:
            return self.restore_splits(self.data, options, observe, horizon).clips["test"]
        self.upgrade_legacy(self.data)
        self.upgrade_legacy(data, options)  # they may have moved
        clips = self.read_clips(data, options)
        pieces = (piece for clip in self.list_new(clips) for piece in clean_clip(clip, Counter()))
        if all(len(piece) < observe + horizon for piece in pieces):  # nothing new can be scored
            with suppress(InputError):
                return self.restore_splits(data, options, observe, horizon).clips["test"]
        splits = splitting.make_splits(clips, observe, horizon, val_fraction=0)
        self.remove_leaked_clips(splits, clips, data)
        return splits.clips["test"]

    def remove_leaked_clips(self, splits: Splits, clips: list[Clip], data: str) -> None:
        """Remove the test clips whose motion or subject this run or an ancestor learned from."""
        test = splits.require_windows("test", data)
        protocol = self.statistics["protocol"]
        actual = PROTOCOLS[test[0].protocol]
        expected = PROTOCOLS[protocol]
        is_compatible = (actual.fps, actual.rooted) == (expected.fps, expected.rooted)
        test[0].require(is_compatible, f"follows the {test[0].protocol} protocol, not {protocol}")
        held_out = {entry[1:4] for entry in self.split["test"]}
        test = [clip for clip in test if (clip.digest, len(clip), clip.offset) not in held_out]

        lineage = [self.split, *self.inherited]
        learned = [entry for split in lineage for entry in list_entries(split, ("train", "val"))]
        digests = {entry.digest for entry in learned}
        labels = {entry.label for entry in learned}
        # At the run's own path a name counts too, as the recording may have been edited.
        is_same_path = Path(data).resolve() == Path(self.data).resolve()
        leaked = [
            c for c in clips + test if c.digest in digests or (is_same_path and c.label in labels)
        ]
        subjects = {normalize_name(entry.parse_label()["subject"]) for entry in learned}
        subjects = {name for name in subjects if is_same_path or not GENERIC_NAME.fullmatch(name)}
        subjects |= {normalize_name(clip.subject) for clip in leaked}
        subjects -= splitting.find_shared_subjects(clips) | {""}
        leaked += [
            c for c in test if subjects & set(map(normalize_name, (c.subject, *c.directories)))
        ]

        stored = [entry.decode_fingerprint() for entry in learned if entry.fingerprint]
        groups = group_copies(stored + [compute_fingerprint(clip.pose) for clip in test])
        leaked += [clip for clip, group in zip(test, groups[len(stored) :]) if group < len(stored)]
        with suppress(InputError):  # the run's own poses are stronger evidence, if they are there
            pieces = self.find_pieces(self.read_unchecked(self.data, NO_OPTIONS), data)
            leaked += find_copies(pieces["train"] + pieces["val"], test)
        drop_test_clips(splits, leaked, data)


def drop_test_clips(splits: Splits, leaked: list[Clip], data: str) -> None:
    test = splits.clips["test"]
    splits.clips["test"] = [clip for clip in test if clip not in leaked]
    if not splits.count_windows("test"):
        raise InputError(f"{data}: the run was trained on every clip or subject of this test split")
    if labels := [clip.label for clip in test if clip in leaked]:
        cause = "the run was trained on their motion or subject"
        print(f"left out {len(labels)} test clips, as {cause}: {splitting.format_names(labels)}")
