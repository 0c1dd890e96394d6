"""What the two simulators share: seeding, smooth curves and a little geometry.

Axes in comments: T frames, N events. A body's own frame is x forward, y to its left, z up.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from sources.clip import Clip
from sources.files import InputError

FPS = 30
CLIPS_PER_SUBJECT = 2  # a shuffled cue has to come from another clip


def simulate_subjects[Person](
    kind: str,
    sample_person: Callable[[Generator], Person],
    simulate_clip: Callable[[Person, ndarray, float, Generator], Clip],
    strength: float,
    seed: int,
    subjects: int,
    seconds: float,
) -> list[Clip]:
    """Sample each person and simulate their clips. Each subject has its own random stream."""
    source = f"simulated {kind}s"
    if not 0 <= strength <= 1:
        raise InputError(f"{source}: the cue's strength must be from 0 to 1, not {strength}")
    if not (seed >= 0 and subjects >= 1 and 1 <= seconds < np.inf):
        raise InputError(f"{source}: expected seed >= 0, subjects >= 1 and seconds >= 1")
    time = np.arange(round(seconds * FPS)) / FPS
    clips = []
    for index in range(subjects):
        person = sample_person(np.random.default_rng([seed, index, 0]))
        for take in range(1, CLIPS_PER_SUBJECT + 1):
            clip = simulate_clip(person, time, strength, np.random.default_rng([seed, index, take]))
            clip.source = source
            clip.subject = f"{kind}{index:02d}"
            clip.name = f"{clip.subject}-{take}"
            clips.append(clip)
    return clips


def apply_smoothstep(x: ndarray) -> ndarray:
    """Return 3x^2 - 2x^3, which rises smoothly from 0 at x <= 0 to 1 at x >= 1."""
    x = np.clip(x, 0, 1)
    return x * x * (3 - 2 * x)


def compute_pulse(age: ndarray, rise: float, hold: float, fall: float) -> ndarray:
    """Return an envelope that is 0 until `age` 0, then rises to 1, holds, and falls to 0."""
    return apply_smoothstep(age / rise) - apply_smoothstep((age - rise - hold) / fall)


def find_latest_event(starts: ndarray, time: ndarray) -> tuple[ndarray, ndarray]:
    """Return each frame's latest event, and its age. The first must begin before the clip."""
    event = np.searchsorted(starts, time, side="right") - 1
    return event, time - starts[event]


def sample_smooth_noise(rng: Generator, time: ndarray, period: float, width: int) -> ndarray:
    """Return value noise (T, width) of about unit variance, with a knot every `period` seconds."""
    knot, part = np.divmod(time / period + rng.random(), 1)
    knot = knot.astype(int)
    values = rng.standard_normal((knot[-1] + 2, width))
    return interpolate_rows(values[knot], values[knot + 1], apply_smoothstep(part))


def interpolate_rows(a: ndarray, b: ndarray, weight: ndarray) -> ndarray:
    return a + weight[:, None] * (b - a)  # (T, width)


def compute_length(vectors: ndarray) -> ndarray:
    return np.sqrt(np.einsum("...c,...c", vectors, vectors))[..., None]


def compute_rotation(
    yaw: ndarray, pitch: ndarray | float = 0, roll: ndarray | float = 0
) -> ndarray:
    """Return the axes forward, left and up (3, T, 3). Positive angles: left, down, to the right."""
    cy, sy, cp, sp, cr, sr = (f(angle) for angle in (yaw, pitch, roll) for f in (np.cos, np.sin))
    zero = np.zeros_like(yaw)
    forward = np.array([cy * cp, sy * cp, zero - sp])
    left = np.array([-sy, cy, zero])
    up = np.array([cy * sp, sy * sp, zero + cp])
    return np.array([forward, cr * left + sr * up, cr * up - sr * left]).transpose(0, 2, 1)


def solve_two_bone_ik(base: ndarray, target: ndarray, bone: float, bend: ndarray) -> list[ndarray]:
    """Inverse kinematics: return the middle and end joints of two equal bones aimed at `target`.

    The middle joint (knee, elbow) is displaced towards `bend`. All arrays are (T, 3).
    """
    distance = compute_length(target - base)
    along = (target - base) / distance
    across = bend - np.einsum("tc,tc->t", bend, along)[:, None] * along
    half = np.minimum(distance / 2, 0.998 * bone)
    # Pythagoras: half^2 + offset^2 = bone^2
    middle = base + half * along + np.sqrt(bone**2 - half**2) * across / compute_length(across)
    return [middle, base + 2 * half * along]
