"""Gaps, jumps, rates, and the agreement of a data set's clips."""

from collections import Counter

import numpy as np
import pytest
from motions import get_walkers, make_clips, make_linear_clip
from numpy.testing import assert_allclose, assert_array_equal

from sources.files import InputError
from sources.preprocessing import clean_clip, extract_window, resample_clip
from sources.splits import get_window_starts, make_splits


def list_intervals(clip):
    return [(piece.offset, piece.offset + len(piece)) for piece in clean_clip(clip, Counter())]


def test_short_gap_is_held_and_long_gap_cuts():
    clip, counts = make_linear_clip(affect=np.arange(100)), Counter()
    original = clip.pose.copy()
    clip.pose[:2] = clip.pose[10:16, 1] = clip.pose[50:57] = clip.affect[20:40] = np.nan
    piece, _ = clean_clip(clip, counts)
    assert list_intervals(clip) == [(2, 50), (57, 100)]
    assert (piece.pose[8:14, 1] == original[9, 1]).all()
    assert_array_equal(piece.pose[:, 0], original[2:50, 0])
    assert_array_equal(piece.affect[17:39, 0], [19] * 7 + [np.nan] * 14 + [40])
    assert +counts == {"short gaps filled": 1, "long gaps cut out": 2}


@pytest.mark.parametrize("frames", [slice(None), np.arange(100) % 30 < 10])
def test_occluded_joint_is_named_with_drop_joints(frames):
    clip = make_linear_clip(joints=("nose", "left_ear", "right_ear"))
    clip.pose[frames, 1] = np.nan
    splits = make_splits([clip], 30, 30, 0)
    assert "--drop-joints left_ear)" in splits.format_summary()
    with pytest.raises(InputError, match="--drop-joints left_ear"):
        splits.require_windows("train", "data")
    with pytest.raises(InputError, match="--drop-joints left_ear"):
        extract_window(clip, 30, 30, None)


@pytest.mark.parametrize(("coordinates", "distance"), [(2, 0.2), (3, 1.0)])
def test_jump_across_a_missing_frame_cuts(coordinates, distance):
    clip = make_linear_clip(coordinates=coordinates)
    clip.pose[40], clip.pose[41:] = np.nan, clip.pose[41:] + distance
    assert list_intervals(clip) == [(0, 41), (41, 100)]


def test_sprint_and_flickering_landmark_do_not_cut():
    sprint, talk = make_linear_clip(), make_linear_clip(coordinates=2)
    sprint.pose[..., 0] += 10 * np.arange(100)[:, None] / 30
    talk.pose[::2, 2] += 0.5
    assert list_intervals(sprint) == list_intervals(talk) == [(0, 100)]


@pytest.mark.parametrize(("fps", "frame_count"), [(24, 124), (120, 25), (50, 60), (29.97, 100)])
def test_resampling_preserves_time(fps, frame_count):
    clip = make_linear_clip(fps=fps, extras={"time": np.arange(100) / fps})
    (piece,) = clean_clip(clip, Counter())
    assert piece.fps == 30 and len(piece) == frame_count
    assert_allclose(piece.pose[:, 0, 0], np.arange(frame_count) / 300, rtol=2e-3, atol=1e-7)
    assert_allclose(piece.extras["time"][:, 0], 10 * piece.pose[:, 0, 0], atol=1e-5)
    assert_array_equal(resample_clip(clip, 30, keep_last=True).pose[-1], clip.pose[-1])


@pytest.mark.parametrize("fps", [10, 15, 23.976, 24, 25, 28.7, 29, 29.8, 30.3, 40, 50, 59.94, 100])
def test_observation_ends_on_a_recorded_frame(fps):
    frame_count = int(40 * fps)  # 1,200 at 30 fps, and 79 scored windows
    clip = make_linear_clip(frame_count, fps, affect=np.arange(frame_count))
    (piece,) = clean_clip(clip, Counter())
    source_frames = piece.affect[:, 0]
    assert_allclose(np.diff(source_frames), fps / 30, rtol=0.08)
    for dense, minimum in (True, 75 if fps > 28.7 else 150), (False, 39 if 28 < fps <= 29 else 70):
        last = get_window_starts(piece, 10, 3, dense) + 9
        assert len(last) >= minimum and (source_frames[last] % 1 == 0).all()
        assert (source_frames[last] <= last * fps / 30 + 2e-3).all()


@pytest.mark.parametrize("fps", [20, 30, 45])
def test_interpolated_mask_survives_resampling(fps):
    frames = np.arange(200)
    clip = make_linear_clip(200, fps, affect=frames, interpolated=frames % 7 > 0)
    (piece,) = clean_clip(clip, Counter())
    last = piece.affect[get_window_starts(piece, 5, 3, dense=True) + 4]
    assert len(last) > 7 and (last % 7 == 0).all()


def test_window_is_extracted_at_the_protocol_rate():
    clip = make_linear_clip(fps=120)
    assert_array_equal(extract_window(clip, 8, 4, None).pose, clip.pose[71::4])
    assert_array_equal(extract_window(clip, 8, 4, 5).pose, clip.pose[5:50:4])
    with pytest.raises(InputError, match="--start can be 0 to 71"):
        extract_window(clip, 8, 4, 72)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda pose: pose / 10, "body size.*--scale"),
        (lambda pose: pose - [0, 0, 0.9], "floor height.*--floor"),
        (lambda pose: pose * [1, -1, 1], "handedness"),
    ],
)
def test_inconsistent_clip_is_refused_by_name(transform, cause):
    clips = get_walkers()
    clips[3] = clips[3].replace_streams({"pose": transform(clips[3].pose)})
    clips[3].source = "outlier.npz"
    with pytest.raises(InputError, match=f"outlier.npz.* differ in {cause}"):
        make_splits(clips, 5, 5, 0.15)


def test_logits_beside_probabilities_are_refused():
    clips, logits = make_clips("abc", 1), np.random.default_rng(0).normal(0, 2, (400, 3))
    for clip in clips:
        clip.affect = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    clips[0].affect = logits
    with pytest.raises(InputError, match="probabilities and logits"):
        make_splits(clips, 5, 5, 0.15)


def test_close_up_is_accepted_beside_a_distant_person():
    clips = make_clips("abc", 1)
    for clip, zoom in zip(clips, (0.05, 0.5, 1)):
        clip.pose = clip.pose[..., :2] * zoom
    assert all(make_splits(clips, 5, 5, 0.15).clips.values())


def test_image_shapes_are_fitted_into_the_widest():
    narrow, wide = (make_linear_clip(coordinates=2, aspect=aspect) for aspect in (1, 2))
    narrow.name, narrow.pose, wide.split, narrow.split = "a", narrow.pose**2, "train", "test"
    (result,) = make_splits([narrow, wide], 5, 5, 0).clips["test"]
    assert result.aspect == 2
    assert_allclose(result.pose, narrow.pose * [0.5, 1] + [0.25, 0], atol=1e-6)
