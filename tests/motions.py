"""Synthetic recordings for the tests of sources/."""

from functools import cache
from pathlib import Path

import numpy as np

from sources.clip import Clip, build_clip, load_arrays
from sources.walkers import simulate_walkers

# COCO's joints in centimetres, facing -y: the nose, then the left joint of each pair.
LEFT_JOINTS = [(3, -8, 168), (8, 0, 165), (19, 0, 145), (22, 3, 117), (23, -5, 92), (10, 0, 92)]
LEFT_JOINTS += [(10, -3, 50), (10, 0, 6)]
STANDING = 0.01 * np.array(
    [(0, -10, 164), *((side * x, y, z) for x, y, z in LEFT_JOINTS for side in (1, -1))]
)


def make_walk(frame_count=180):
    """COCO's joints move along -y from (3, 2), and oscillate about the vertical axis."""
    time = np.arange(frame_count)[:, None] / 30
    x, y, z = STANDING.T
    cos, sin = np.cos(0.3 * np.sin(5 * time)), np.sin(0.3 * np.sin(5 * time))
    pose = [3 + cos * x - sin * y, 2 - time + sin * x + cos * y, z + 0 * time]
    return np.stack(pose, axis=2).astype(np.float32)


def make_image_walk():
    return (make_walk()[..., [0, 2]] * [0.4, -0.4] + [-0.7, 0.9]).astype(np.float32)


def make_linear_clip(frame_count=100, fps=30, coordinates=3, **fields):
    """Three joints that move along x at 0.1 units a second, so that x encodes the time."""
    pose = np.zeros((frame_count, 3, coordinates)) + np.array([0, 0.1, 0.2])[:, None]
    pose[..., 0] += 0.1 * np.arange(frame_count)[:, None] / fps
    return Clip(pose, fps, **fields)


def make_clip(seed, frame_count=400, fps=30, **fields):
    """Five joints, each a sum of sines of its own."""
    rng = np.random.default_rng(seed)
    time = np.arange(frame_count)[:, None, None, None] / fps
    waves = np.sin(time * rng.uniform(0.3, 5, (5, 3, 4)) + rng.uniform(0, 7, (5, 3, 4)))
    pose = rng.uniform(0, 0.8, (5, 3)) + 0.05 * waves.sum(axis=-1)
    defaults = {"name": str(seed), "affect": rng.random((frame_count, 2))}
    return Clip(pose, fps, **defaults | fields)


def make_clips(subjects, take_count, first_seed=0, **fields):
    return [
        make_clip(first_seed + index * take_count + take, subject=subject, **fields)
        for index, subject in enumerate(subjects)
        for take in range(take_count)
    ]


@cache
def _simulate_walkers():
    return simulate_walkers(subjects=5, seconds=8)


def get_walkers():
    """Ten clips of five people. The clips are new, but their arrays are shared."""
    return [clip[:] for clip in _simulate_walkers()]


def save_arrays(path, **arrays):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.savez(file, **{key: value for key, value in arrays.items() if value is not None})
    return path


def read_clip(path, fps=None):
    """Read an .npz clip exactly as it is stored."""
    return build_clip(load_arrays(path), path, fps)


def list_labels(clips):
    return [clip.label for clip in clips]
