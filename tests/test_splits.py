"""No person and no motion crosses a split, and no honest clip is discarded."""

import unicodedata
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from motions import get_walkers, list_labels, make_clip, make_clips

from sources import duplicates
from sources.clip import Clip, write_clip
from sources.files import InputError
from sources.loading import read_clips
from sources.skeleton import get_mirror_order
from sources.splits import make_splits
from sources.talkers import simulate_talkers


def split_clips(clips, val_fraction=0.15, fold=None):
    return make_splits(clips, 5, 15, val_fraction, fold)


def list_frames(clips):
    return [tuple(root) for clip in clips for root in clip.pose[:, 0].tolist()]


def get_assignment(splits):
    return {clip.label: name for name, clips in splits.clips.items() for clip in clips}


@pytest.mark.parametrize(
    ("subjects", "take_count", "method", "frame_counts"),
    [
        ("abcdefghijklmnopqrst", 1, "by subject", [5600, 1200, 1200]),
        ("abc", 2, "by subject", [800, 800, 800]),
        ("ab", 10, "by clip", [5600, 1200, 1200]),
        ([""], 3, "by clip", [400, 400, 400]),
        ([""], 1, "by time", [280, 60, 60]),
        ("ab", 1, "by time", [560, 120, 120]),
    ],
)
def test_every_frame_is_in_exactly_one_split(subjects, take_count, method, frame_counts):
    clips = make_clips(subjects, take_count)
    splits = split_clips(clips)
    frames = [list_frames(part) for part in splits.clips.values()]
    assert splits.method == method and list(map(len, frames)) == frame_counts
    assert sorted(frames[0] + frames[1] + frames[2]) == sorted(list_frames(clips))
    for first, second in combinations(splits.clips.values(), 2) if method == "by subject" else ():
        assert not {clip.subject for clip in first} & {clip.subject for clip in second}
    without_val = split_clips(clips, val_fraction=0).clips
    assert not without_val["val"] and list_frames(without_val["test"]) == frames[2]


def test_fixed_split_is_kept_and_val_is_carved_from_train():
    train, test = make_clips("abcd", 2, split="train"), make_clips("ef", 1, 8, split="test")
    splits = split_clips(train + test, 0.25)
    assert list_labels(splits.clips["test"]) == list_labels(test) and len(splits.clips["val"]) == 2
    assert splits.method.endswith("val carved from train by subject")
    gimo = [replace(clip, kind="gazemotion") for clip in train + test]
    assert "--val-fraction 0" in split_clips(gimo).format_summary()
    assert "--val-fraction 0" not in split_clips(gimo, 0).format_summary()


@pytest.mark.parametrize("fold_count", [2, 3, 7])
def test_folds_test_every_subject_once(fold_count):
    clips, tested = make_clips("abcde", 2, split="train") + make_clips("fg", 2, 10), []
    for index in range(fold_count):
        parts = split_clips(clips, fold=(index, fold_count)).clips.values()
        train, val, test = ({clip.subject for clip in part} for part in parts)
        assert train and val and sorted([*train, *val, *test]) == list("abcdefg")
        tested += test
    assert sorted(tested) == list("abcdefg")
    with pytest.raises(InputError, match=r"--folds .* 7"):
        split_clips(clips, fold=(0, 8))


def test_summary_names_subjects_and_cue_coverage():
    clips = make_clips(["ana"], 1, split="train") + make_clips(["bo", "cy"], 2, 1, split="test")
    for clip in clips[2:]:
        clip.affect[:] = np.nan
    splits = split_clips(clips, 0)
    assert splits.measure_cue_coverage("test", "affect") == 0.25
    _, train, _, test = splits.format_summary(["affect"]).splitlines()
    assert train.endswith("affect in 100% ana") and test.endswith("affect in 25%  bo, cy")


def test_summary_wraps_subjects_at_100_columns():
    names = [f"participant-{index}" for index in range(40)]
    summary = split_clips(make_clips(names, 1, frame_count=30)).format_summary(["affect"])
    assert max(map(len, summary.splitlines())) <= 100
    assert set(names) <= set(summary.replace(",", " ").split())


def test_summary_shows_few_notes_of_one_kind():
    clips = [make_clip(seed, 30, notes=[f"skipped (file {seed})"]) for seed in range(8)]
    *shown, last = split_clips(clips).list_notes()
    assert len(shown) == 5 and last == "and 3 similar"


def test_point_cue_must_have_one_unit_in_all_clips():
    clips = make_clips("abcd", 1)
    for clip, distance in zip(clips, (0, 1, 10, np.nan)):
        clip.source, clip.extras = clip.subject, {"cup_point": clip.pose[:, 0] + [distance, 0, 0]}
    split_clips(clips)
    clips[1].extras["cup_point"] *= 100
    with pytest.raises(InputError, match="b and a differ in the distance of cup_point"):
        split_clips(clips)


# Subjects


def split_layout(root, names):
    for seed, name in enumerate(names):
        write_clip(make_clip(seed, 60), root / f"{name}.npz")
    return split_clips(read_clips(root))


@pytest.mark.parametrize(
    "layout",
    [
        "session_{take}/{person}/take",
        "2026-03-0{take}/{person}/a",
        "0{take}.03.2026/{person}/a",
        "Day {take}/{person}",
        "week{take}/cam1/{person}/a",
        "{person}/session_{take}/take",
        "{person}/walking/{take}",
        "{person}/greeting{take}",
        "{person}/p{take}",
        "lab{take}/subject_{person}/a",
    ],
)
def test_subjects_are_found_at_their_directory_level(tmp_path, layout):
    names = ("ana", "bo", "cy", "di")
    paths = [layout.format(take=take, person=name) for take in (1, 2, 3) for name in names]
    splits = split_layout(tmp_path, paths)
    subjects = [{c.subject.removeprefix("subject_") for c in v} for v in splits.clips.values()]
    assert splits.method == "by subject" and len(get_assignment(splits)) == 12
    assert sorted(name for part in subjects for name in part) == list(names)


def test_sessions_taken_as_subjects_get_a_note(tmp_path):
    paths = [f"day{day}/{name}_{day}" for day in range(3) for name in ("ana", "bo")]
    assert "one person may be in several splits" in split_layout(tmp_path, paths).format_summary()


def test_ambiguous_layout_is_refused(tmp_path):
    paths = [f"{site}/{name}/a" for site in ("oslo", "rome", "lima") for name in ("ana", "bo")]
    with pytest.raises(InputError, match="ambiguous, as lima or ana could be"):
        split_layout(tmp_path, paths)


@pytest.mark.parametrize(
    "names",
    [
        ("Cy", "cy"),
        ("P01", "p_1"),
        ("ana li", "Ana-Li"),
        ("Zoë", unicodedata.normalize("NFD", "ZOË")),
    ],
)
def test_spellings_of_a_name_are_one_subject(names):
    clips = make_clips([*names, "a", "b"], 1)
    for index in range(3):
        parts = split_clips(clips, 0, fold=(index, 3)).clips
        assert {len({clip.subject for clip in parts["test"]}), len(parts["test"])} in ({1}, {1, 2})
    with pytest.raises(InputError, match="subjects, 3"):
        split_clips(clips, fold=(0, 4))


# Copies


def smooth_pose(pose, width):
    padded = np.pad(pose, [(width // 2,) * 2, (0, 0), (0, 0)], "edge")
    return np.mean([padded[shift:][: len(pose)] for shift in range(width)], axis=0)


def retime_pose(pose, rate):
    frames, weights = np.divmod(np.arange(0, len(pose) - 1, rate), 1)
    before, after = pose[frames.astype(int)], pose[frames.astype(int) + 1]
    return before + weights[:, None, None] * (after - before)


def rotate_pose(pose):
    result = pose + 0.3
    result[..., :2] = result[..., :2] @ [[0.6, 0.8], [-0.8, 0.6]]
    return result


TRANSFORMS = {
    "exact": lambda clip: clip.pose,
    "mirrored": lambda clip: (
        clip.pose[:, get_mirror_order(clip.joints)] * [-1, 1, 1][: clip.pose.shape[2]]
    ),
    "reflected": lambda clip: -clip.pose,
    "rotated": lambda clip: rotate_pose(clip.pose),
    "scaled and rounded": lambda clip: (1.2 * clip.pose).round(3),
    "trimmed": lambda clip: clip.pose[101:161],
    "smoothed": lambda clip: smooth_pose(clip.pose, 3),
    "strongly smoothed": lambda clip: smooth_pose(clip.pose, 11),
    "smoothed and trimmed": lambda clip: smooth_pose(clip.pose, 11)[80:170],
    "slower": lambda clip: retime_pose(clip.pose, 0.5),
    "faster": lambda clip: retime_pose(clip.pose, 1.25),
    "retimed and trimmed": lambda clip: retime_pose(clip.pose, 0.9)[40:-30],
    "root-centred": lambda clip: clip.pose - clip.pose[:, :1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("coordinates", [2, 3])
def test_copy_joins_its_original_and_nothing_is_discarded(transform, coordinates):
    clips = get_walkers() if coordinates == 3 else simulate_talkers(subjects=5, seconds=8)
    for index in (0, 5):
        pose = TRANSFORMS[transform](clips[index])
        clips.append(Clip(pose, 30, subject=f"other{index}", name="copy"))
    splits = split_clips(clips)
    pieces = {clip.label: clip for part in splits.clips.values() for clip in part}
    assignment, labels = get_assignment(splits), list_labels(clips)
    assert len(pieces) == 12 and len({piece.group for piece in pieces.values()}) == 10
    for original, copy in (labels[0], labels[10]), (labels[5], labels[11]):
        assert pieces[original].group == pieces[copy].group
        assert assignment[original] == assignment[copy]


@pytest.mark.parametrize("fps", [24, 30, 120])
def test_copy_in_a_fixed_test_split_is_unscored_by_name(fps):
    train = make_clips("abc", 1, split="train", fps=fps, frame_count=12 * fps)
    copy = Clip(train[1].pose[101:-93] * [1, -1, 1], fps, split="test", name="copy")
    splits = split_clips([copy, make_clip(9, split="test"), *train], 0)
    assert list_labels(splits.clips["test"]) == ["test/9"] and len(splits.clips["train"]) == 3
    assert "not scored (test/copy): 1" in splits.format_summary()


def cut_overlapping(take, take_index, length, step):
    starts = range(0, len(take) - length + 1, step)
    return [Clip(take.pose[s : s + length], 30, name=f"{s}-{take_index}") for s in starts]


def test_overlapping_cuts_of_a_take_stay_on_one_side():
    takes = [cut_overlapping(clip, index, 100, 45) for index, clip in enumerate(get_walkers())]
    assignment = get_assignment(split_clips([cut for cuts in takes for cut in cuts]))
    assert len(assignment) == 40 and len(set(assignment.values())) == 3
    assert all(len({assignment[cut.label] for cut in cuts}) == 1 for cuts in takes)


@pytest.mark.parametrize("step", [0, 210])
def test_time_split_of_overlapping_clips_keeps_all_frames_without_a_leak(step):
    take = make_clip(0, 720)
    clips = [Clip(take.pose[n * step :][:300] * (1 + n), 30, name=str(n)) for n in range(3)]
    frames = {
        name: [int(c.name) * step + c.offset + t for c in part for t in range(len(c))]
        for name, part in split_clips(clips).clips.items()
    }
    assert sum(map(len, frames.values())) == 900 and frames["test"]
    assert not set(frames["test"]) & set(frames["train"] + frames["val"])


def test_synchronized_subjects_are_not_copies():
    rng, phase = np.random.default_rng(0), np.sin(np.arange(300) / 8)[:, None, None]
    body, squat = rng.uniform(0, 1, (12, 3)), rng.uniform(0, 0.2, (12, 3))
    clips = [
        Clip(body + rng.normal(0, 0.02, body.shape) + phase * squat, 30, subject=name)
        for name in "abcdef"
    ]
    splits = split_clips(clips)
    assert splits.method == "by subject" and list(map(len, splits.clips.values())) == [4, 1, 1]


def test_shared_demo_joins_nobody():
    subjects = [f"{index:02}" for index in range(20)]
    clips = make_clips(subjects, 1, frame_count=60)
    demos = [make_clip(99, 60, subject=subject, name="demo") for subject in subjects]
    expected, splits = get_assignment(split_clips(clips)), split_clips(clips + demos)
    trained = {f"{label[:2]}/demo": "train" for label in expected if expected[label] == "train"}
    assert get_assignment(splits) == expected | trained
    assert splits.format_summary().count("/demo") == 6


def test_copies_that_join_all_subjects_are_refused():
    clips = make_clips(["ana", "bo", "cy"], 2)
    clips += [replace(clip, subject="best") for clip in clips[::2]]
    with pytest.raises(InputError, match=r"no test split .* ana, best, bo, cy are all joined"):
        split_clips(clips)


@pytest.mark.filterwarnings("error")
def test_tiny_and_motionless_clips_are_split_without_error():
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = rng.choice([1, 2, 3]), rng.choice([2, 3])
        clips = [
            Clip(rng.random(shape) * 0.1 + rng.normal(0, noise, (length, *shape)), 30, name=str(n))
            for n, length in enumerate(rng.choice([2, 4, 9, 11, 30], rng.integers(1, 6)))
            for noise in [rng.choice([0, 0.01])]
        ]
        for clip in clips:
            clip.pose += np.arange(shape[0])[:, None]
        splits = make_splits(clips, 2, 2, 0.15)
        frame_count = sum(len(piece) for part in splits.clips.values() for piece in part)
        assert frame_count == sum(len(clip) for clip in clips if len(clip) >= 4)
        fingerprints = [duplicates.compute_fingerprint(clip.pose) for clip in clips]
        assert len(duplicates.group_copies(fingerprints)) == len(clips)


def test_confirmation_count_is_linear_in_clip_count(monkeypatch):
    calls, is_copy = [], duplicates.is_copy
    monkeypatch.setattr(duplicates, "is_copy", lambda *args: calls.append(1) or is_copy(*args))
    poses = [make_clip(seed, 80).pose for seed in range(200)]
    assert duplicates.group_copies(poses) == list(range(200)) and len(calls) <= 3 * 200
