"""Which clips are for training, validation and testing. The names decide, and no seed.

No person and no motion may be on two sides of a split. Subjects or clips that share a likely
copy therefore form one unit, which is assigned as a whole.
"""

import hashlib
import re
import textwrap
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean

import numpy as np

from sources.clip import CUE_KEYS, PROTOCOLS, SPLITS, Clip
from sources.duplicates import DisjointSets, find_copies, group_copies
from sources.files import InputError
from sources.preprocessing import check_consistency, clean_clip, match_aspect

TEST_FRACTION = 0.15
DEMO_FRACTION = 0.2  # a clip that so many distinct subjects have, and at least three, joins nobody
MAX_SIMILAR_NOTES = 5
# These patterns match the results of `normalize_name`.
PERSON_NAME = re.compile(r"(subject|subj?|person|participant|user|actor|speaker|p(?= \d))(\W.*)?")
GENERIC_NAME = re.compile(  # directories that hold files, and say nothing of who is in them
    r"(all|data|dataset|clip|file|recording|take|trial|session|sess?|visit|week|month|\w*day|video"
    r"|cam|camera|scene|task|batch|part|table|mocap|motion|raw|new|old|out|output|example|original"
    r"|copy|backup|mirror|smooth|shot|chunk|segment|pose|landmark|morning|afternoon|evening"
    r"|walk|run|jump|sit|stand|talk|bvh|csv|np[yz])(s|ed|\w?ing)?"
    r"(\W.*)?|\d{8}|\d{4} \d+ \d+|\d+ \d+ \d{4}"  # dates
)


def get_window_starts(clip: Clip, observe: int, horizon: int, dense: bool) -> np.ndarray:
    """Training uses every window; scoring follows the published protocol, which skips the last.

    A window whose last observed frame is interpolated would know its own future, and is not used.
    """
    last_start = len(clip) - observe - horizon
    starts = np.flatnonzero(clip.is_recorded[observe - 1 :])
    if dense:
        return starts[starts <= last_start]
    starts = starts[starts < last_start]
    return starts[np.diff(starts // PROTOCOLS[clip.protocol].stride, prepend=-1) > 0]


@dataclass
class Splits:
    clips: dict[str, list[Clip]]  # train, val, test: clean pieces, each at least one window long
    observe: int
    horizon: int
    method: str
    counts: Counter[str] = field(default_factory=Counter)  # what was assumed, cut or skipped

    def list_starts(self, split: str) -> list[np.ndarray]:
        """Return the first frames of each clip's windows."""
        window = self.observe, self.horizon, split == "train"
        return [get_window_starts(clip, *window) for clip in self.clips[split]]

    def count_windows(self, split: str) -> int:
        return sum(map(len, self.list_starts(split)))

    def measure_cue_coverage(self, split: str, key: str) -> float:
        """Return the fraction of windows that have the cue `key` in any observed frame."""
        count = 0
        for clip, starts in zip(self.clips[split], self.list_starts(split)):
            if clip.has_values(key):
                totals = np.append(0, np.isfinite(clip.get_streams()[key]).any(axis=1).cumsum())
                count += np.sum(totals[starts + self.observe] > totals[starts])
        return count / max(self.count_windows(split), 1)

    def list_notes(self) -> list[str]:
        """Show few of the notes that differ only in parentheses, as each file may have one."""
        similar = defaultdict(list)
        for note, count in (+self.counts).items():
            similar[note.partition(" (")[0]].append(f"{note}: {count:,}")
        for notes in similar.values():
            if hidden := notes[MAX_SIMILAR_NOTES:]:
                notes[MAX_SIMILAR_NOTES:] = [f"and {len(hidden):,} similar"]
        return list(chain(*similar.values()))

    def format_summary(self, cue_keys: Iterable[str] = ()) -> str:
        lines = []
        for split, clips in self.clips.items():
            subjects = {clip.subject for clip in clips}
            labels = {clip.label for clip in clips}
            line = f"{split:<5}  subjects {len(subjects):<4} clips {len(labels):<6,}"
            line += f" windows {self.count_windows(split):<8,}"
            for key in cue_keys:
                line += f" {key} in {self.measure_cue_coverage(split, key):<4.0%}"
            lines.append(f"{line} {format_names(subjects)}")
        wrapper = textwrap.TextWrapper(
            100, "  ", " " * 9, break_on_hyphens=False, break_long_words=False
        )
        return "\n".join([f"split {self.method}", *map(wrapper.fill, lines + self.list_notes())])

    def require_windows(self, split: str, data: str) -> list[Clip]:
        if not self.count_windows(split):
            hint = "--val-fraction 0" if split == "val" else "a shorter --horizon"
            raise InputError(
                f"{data}: no window of {self.observe + self.horizon} frames in the {split} split "
                f"(split {'; '.join([self.method, *self.list_notes()])}); "
                f"record more, or try {hint}"
            )
        return self.clips[split]


def format_names(names: Iterable[str]) -> str:
    ordered = sorted(set(names) - {""})
    return ", ".join(ordered[:40]) + ", ..." * (len(ordered) > 40)


def normalize_name(name: str) -> str:
    """Return one spelling for P01, p_1 and p-1: "p 1"."""
    name = re.sub(r"0*(\d+)", r" \1 ", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\s_.-]+", " ", name).strip()


def list_cue_digests(clip: Clip) -> list[str]:
    """Hash the rate and the cues, with a result after each, so that a cue may be added later."""
    state = hashlib.sha256(np.array([clip.fps]).data)
    digests = [state.hexdigest()[:16]]
    for key in filter(clip.has_values, (*CUE_KEYS, "visibility", *sorted(clip.extras))):
        values = clip.get_streams()[key]
        state.update(np.where(np.isnan(values), -2, values).tobytes())
        digests.append(state.hexdigest()[:16])
    return digests


def set_digests(clips: list[Clip]) -> None:
    for clip in clips:
        digest = hashlib.sha256(np.ascontiguousarray(clip.pose).data).hexdigest()[:16]
        clip.group = clip.digest = digest
        clip.cue_digest = list_cue_digests(clip)[-1]


def make_splits(
    clips: list[Clip],
    observe: int,
    horizon: int,
    val_fraction: float,
    fold: tuple[int, int] | None = None,
) -> Splits:
    """With `fold` (i, n), the subjects are dealt into n folds, and fold i is the test split."""
    window = observe + horizon
    counts = Counter(note for clip in clips for note in clip.notes)
    if is_fixed := not fold and any(clip.split for clip in clips):
        counts["clips outside the data's own splits left out"] = sum(not c.split for c in clips)
        clips = [clip for clip in clips if clip.split]
    pieces = prepare_pieces(clips, window, counts)

    def hold_out(clips: list[Clip], fraction: float, unit: str) -> tuple[list[Clip], list[Clip]]:
        """Return the clips that remain, and about `fraction` of them."""
        if unit == "time":
            return hold_out_endings(clips, fraction, window)
        units = list_units(clips, unit)
        count = min(max(round(fraction * len(units)), 1), len(units) - 1)
        return partition_clips(clips, units[:count], counts)

    train, val, test = ([c for c in pieces if c.split == name and is_fixed] for name in SPLITS)
    val = remove_copies(val, train, counts) if val_fraction else []
    if is_fixed:
        # Validation should be as hard as the test: if that has the training subjects, so has this.
        is_shared = bool(find_shared_subjects(pieces))
        unit = "time" if is_shared else choose_unit(train, has_test=bool(test))
        method = "as the data fix it" + " (train and test share subjects)" * is_shared
        if test:
            test = remove_copies(test, train + val, counts)
        else:
            train, test = hold_out(train, TEST_FRACTION, unit)
            method += f", with test carved from train by {unit}"
    elif fold:
        units = list_units(pieces, "subject")
        index, count = fold
        method = f"by subject, fold {index + 1} of {count}"
        unit = "subject"
        if not (2 <= count <= len(units) and 0 <= index < count):
            raise InputError(f"--folds must be from 2 to the number of subjects, {len(units)}")
        train, test = partition_clips(pieces, units[index::count], counts)
    else:
        unit = choose_unit(pieces)
        train, test = hold_out(pieces, TEST_FRACTION, unit)
        method = f"by {unit}"
    if val_fraction and not val:
        is_indivisible = unit != "time" and len(list_units(train, unit)) < 2
        if is_indivisible:
            unit = "clip" if len(list_units(train, "clip")) > 2 else "time"
        train, val = hold_out(train, val_fraction / (1 if is_fixed else 1 - TEST_FRACTION), unit)
        if is_fixed or fold or is_indivisible:
            method += f", with val carved from train by {unit}"
        if clips[0].kind == "gazemotion":
            method += " (--val-fraction 0 trains on all of it, as the authors do)"
    return Splits(dict(zip(SPLITS, (train, val, test))), observe, horizon, method, counts)


def prepare_pieces(clips: list[Clip], window: int, counts: Counter[str]) -> list[Clip]:
    """Return the clean pieces of at least `window` frames, each with its subject and group."""
    set_digests(clips)
    if all(clip.kind == "simulated" and len(clip) >= window for clip in clips):
        return clips  # they are clean, and known to differ
    pieces = [piece for clip in clips for piece in clean_clip(clip, counts)]
    short_count = sum(len(piece) < window for piece in pieces)
    counts[f"clips or pieces shorter than a window ({window} frames) skipped"] = short_count
    pieces = [piece for piece in pieces if len(piece) >= window]
    if not pieces:
        return []
    resolve_subjects(pieces)
    subjects = {normalize_name(piece.subject) for piece in pieces}
    if len(subjects) > 2 and all(map(GENERIC_NAME.fullmatch, subjects)):
        note = "subjects not named like people, so one person may be in several splits"
        counts[note] = len(subjects)
    groups = DisjointSets[str]()
    distinct = list({(piece.digest, piece.offset): piece for piece in pieces}.values())
    for piece, index in zip(distinct, group_copies([piece.pose for piece in distinct])):
        groups.merge_items([piece.digest, distinct[index].digest])
    labels = defaultdict(set)
    for piece in pieces:
        piece.group = groups.find_root(piece.digest)
        labels[piece.group].add(piece.label)
    sizes = [len(group) for group in labels.values() if len(group) > 1]
    counts[f"clips with likely copies, in groups of up to {max(sizes, default=0)}"] = sum(sizes)
    # A copy may be mirrored or root-centred on purpose.
    check_consistency([piece for piece in pieces if len(labels[piece.group]) == 1] or pieces[:1])
    aspects = {piece.aspect for piece in pieces if piece.aspect}
    if len(aspects) > 1:
        counts[f"image shapes fitted into one of aspect {max(aspects):.2f}"] = len(aspects)
        pieces = [match_aspect(piece, max(aspects)) for piece in pieces]
    return pieces


def resolve_subjects(clips: list[Clip]) -> None:
    """Rename subjects in place: session_1/ana/take is Ana's, and Cy and cy are one person.

    Any level whose names recur below several top directories could be the people. The level whose
    names read most like people's is taken, and a tie with the top level is refused.
    """
    paths = {c: [c.subject, *c.name.split("/")] for c in clips if c.subject in c.directories}
    scores: dict[int, int] = {}
    for level in range(max(map(len, paths.values()), default=0)):
        # Files can be named after people too, but only below generic directories.
        depth = level + (scores.get(0, -1) >= 0)
        pairs = {(normalize_name(path[level]), path[0]) for path in paths.values() if path[depth:]}
        counts = Counter(name for name, _ in pairs)
        if not level or len(counts) < len(pairs):
            scores[level] = round(fmean(map(score_person_name, counts)))
    level = max(scores, key=scores.__getitem__, default=0)
    for clip, path in paths.items():
        ties = [path[d] for d in scores if d < len(path) - 1 and scores[d] == scores[level] >= 0]
        clip.require(
            level or len(ties) < 2,
            f"the layout is ambiguous, as {' or '.join(ties)} could be the subject; "
            "name the people's directories like subject_ana, or the others like session_1",
        )
        is_numbered_file = level == len(path) - 1 and path[level].isdigit()
        if level < len(path) and not is_numbered_file:
            clip.subject = path.pop(level)
            clip.name = "/".join(path)
    spellings: dict[str, str] = {}
    for clip in sorted(clips, key=lambda clip: clip.subject):
        subject = spellings.setdefault(normalize_name(clip.subject), clip.subject)
        if subject != clip.subject:
            clip.subject, clip.name = subject, f"{clip.subject}/{clip.name}"


def score_person_name(name: str) -> int:
    return 1 if PERSON_NAME.fullmatch(name) else -bool(GENERIC_NAME.fullmatch(name))


def find_shared_subjects(clips: list[Clip]) -> set[str]:
    """Return those whom the data themselves put in both train and test, as HumanEva-I does."""
    train, test = (
        {normalize_name(clip.subject) for clip in clips if clip.split == split}
        for split in ("train", "test")
    )
    return train & test - {""}


def list_units(clips: list[Clip], unit: str) -> list[list[Clip]]:
    """Group the clips by "subject" or "clip", merging those that share a copy. Shuffle by hash."""
    names = [clip.subject if unit == "subject" else clip.label for clip in clips]
    sharing = defaultdict(set)
    merged = DisjointSets[str]()
    units = defaultdict(list)
    for clip, name in zip(clips, names):
        sharing[clip.group].add(name)
    distinct = {name for group in sharing.values() if len(group) == 1 for name in group}
    for group in sharing.values():
        if len(group) > 1 and len(group & distinct) < max(3, DEMO_FRACTION * len(distinct)):
            merged.merge_items(group)
    for clip, name in zip(clips, names):
        units[merged.find_root(name) if merged else name].append(clip)

    def get_rank(name: str) -> tuple[bool, int]:
        """Alphabetical neighbours are often alike. A merged majority goes last, to training."""
        is_majority = name in merged and 2 * len(units[name]) > len(clips)
        return is_majority, zlib.crc32(name.encode(errors="replace"))

    return [units[name] for name in sorted(units, key=get_rank)]


def choose_unit(clips: list[Clip], has_test: bool = False) -> str:
    """Three splits need three subjects, or else three clips, or else are cut by time."""
    subjects = {clip.subject for clip in clips}
    count = len(list_units(clips, "subject"))
    if len(subjects) > 2 and count > 1:
        return "subject"
    if not has_test and sum(score_person_name(normalize_name(name)) >= 0 for name in subjects) > 2:
        raise InputError(
            f"no test split is possible: the subjects {format_names(subjects)} are all joined by "
            "likely copies of each other's clips; remove the copies, or make train/ and test/"
        )
    return "clip" if len(list_units(clips, "clip")) > 2 else "time"


def remove_copies(held_out: list[Clip], training: list[Clip], counts: Counter[str]) -> list[Clip]:
    groups = {clip.group for clip in training}
    labels = {clip.label for clip in held_out if clip.group in groups}
    counts[f"held-out copies of training clips, not scored ({format_names(labels)})"] += len(labels)
    return [clip for clip in held_out if clip.group not in groups]


def partition_clips(
    clips: list[Clip], units: list[list[Clip]], counts: Counter[str]
) -> tuple[list[Clip], list[Clip]]:
    """Return the clips outside `units`, and those in them less any demo that both sides have."""
    chosen = {clip for unit in units for clip in unit}
    kept = [clip for clip in clips if clip not in chosen]
    return kept, remove_copies([clip for clip in clips if clip in chosen], kept, counts)


def hold_out_endings(
    clips: list[Clip], fraction: float, window: int
) -> tuple[list[Clip], list[Clip]]:
    """Cut the ends off the longest clips until `fraction` of the frames is held out."""
    has_copies = len({clip.group for clip in clips}) < len({clip.label for clip in clips})
    remaining = np.inf if has_copies else fraction * sum(map(len, clips))  # cut copies alike
    kept: list[Clip] = []
    held_out: list[Clip] = []
    for clip in sorted(clips, key=len, reverse=True):
        frames = min(max(round(fraction * len(clip)), 3 * window // 2), len(clip) // 2)
        if remaining > 0 and frames > window:
            kept.append(clip[:-frames])
            held_out.append(clip[-frames:])
            held_out[-1].offset += len(clip) - frames
            remaining -= frames
        elif remaining > 0 and kept and len(clip) > window:  # too short to cut in two
            held_out.append(clip)
            remaining -= len(clip)
        else:
            kept.append(clip)
    if has_copies:  # an ending that another clip's training part shows stays in training
        copies = find_copies(kept, held_out)
        kept += copies
        held_out = [clip for clip in held_out if clip not in copies]
    return kept, held_out
