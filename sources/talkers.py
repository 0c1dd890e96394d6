"""Simulated talkers: 33 MediaPipe landmarks in 2D, with a face that predicts the next gesture.

Every 1.5 to 3 s a talker makes one of six gestures, drawn without regard to the last. One emotion
bursts 0.4 to 0.9 s before: its channel encodes the gesture, and its height the size. The
pairing is made up, and is no claim about real people. About a tenth of the time the face reading is
noise.

The body is posed in 3D, in metres from the pelvis, and seen from straight ahead in a square image.
T is frames and N is gestures.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from sources.clip import Clip
from sources.simulation import (
    FPS,
    apply_smoothstep,
    compute_length,
    compute_pulse,
    compute_rotation,
    find_latest_event,
    sample_smooth_noise,
    simulate_subjects,
    solve_two_bone_ik,
)
from sources.skeleton import MEDIAPIPE_JOINTS

EMOTIONS = ("anger", "contempt", "disgust", "fear", "happiness", "neutral", "sadness", "surprise")


class Gesture(NamedTuple):
    lead: float  # seconds from the burst to the gesture
    left_wrist: tuple[float, float, float]  # from its rest position: forward, outward, up
    right_wrist: tuple[float, float, float]
    torso: tuple[float, float, float]  # radians: turn to the left, bow, tilt to the right
    head: tuple[float, float, float]  # likewise, on top of the torso's
    shrug: float = 0.0


GESTURES = {
    # raises the right fist
    "anger": Gesture(0.6, (0, 0.05, 0), (0, 0.2, 0.68), (0.2, 0.15, 0.16), (-0.2, 0.1, 0)),
    # waves something away to the left, and looks the other way
    "disgust": Gesture(0.7, (0, 0.5, 0.38), (0.05, -0.2, 0.16), (0.2, -0.05, 0.2), (-0.9, 0, 0.1)),
    # ducks behind both hands
    "fear": Gesture(
        0.65, (0.05, -0.04, 0.46), (0.05, -0.04, 0.46), (0, 0.35, -0.16), (0, 0.1, -0.1), 0.04
    ),
    # throws both arms up
    "happiness": Gesture(
        0.8, (-0.1, 0.26, 0.78), (-0.1, 0.26, 0.78), (0, -0.1, 0), (0, -0.35, 0), 0.03
    ),
    # slumps, and lets the arms drop
    "sadness": Gesture(
        0.85, (-0.08, 0.1, -0.2), (-0.08, 0.1, -0.2), (0, 0.5, 0.04), (0, 0.3, 0), -0.03
    ),
    # shrugs with open arms
    "surprise": Gesture(
        0.75, (-0.08, 0.36, 0.2), (-0.08, 0.36, 0.2), (0, -0.1, -0.1), (0, 0, -0.25), 0.06
    ),
}
GESTURE_EMOTIONS = np.array([EMOTIONS.index(emotion) for emotion in GESTURES])
LEADS = np.array([gesture.lead for gesture in GESTURES.values()])
PEAKS = np.array([np.hstack(gesture[1:]) for gesture in GESTURES.values()])  # (6, 13)

# Landmarks of the left side: forward, left and up from the top of the neck, and from the pelvis.
FACE = {
    "{}_eye_inner": (0.085, 0.018, 0.09),
    "{}_eye": (0.083, 0.033, 0.091),
    "{}_eye_outer": (0.075, 0.047, 0.09),
    "{}_ear": (0, 0.078, 0.07),
    "mouth_{}": (0.082, 0.026, 0.015),
}
LEG = {
    "{}_hip": (0, 0.1, 0),
    "{}_knee": (0, 0.11, -0.42),
    "{}_ankle": (0, 0.115, -0.82),
    "{}_heel": (0, 0.105, -0.87),
    "{}_foot_index": (0, 0.16, -0.9),
}
# From the wrist: along the forearm, and across it.
HAND = {"{}_pinky": (0.08, -0.025), "{}_index": (0.095, 0.01), "{}_thumb": (0.05, 0.035)}


class Talker(NamedTuple):
    width: float
    torso: float
    forearm: float  # and upper arm
    wrists: ndarray  # (3,) at rest: forward, outward and up from the shoulder
    duration: float  # of a gesture
    amplitude: float
    zoom: float  # image heights for each metre
    pelvis: ndarray  # (2,) in the image
    resting_face: ndarray  # (8,) logits


def simulate_talkers(
    strength: float = 1.0, seed: int = 0, subjects: int = 40, seconds: float = 36.0
) -> list[Clip]:
    """Two clips of `seconds` for each subject. `strength` changes `affect` and nothing else.

    Each true burst shows with probability `strength`, or else one for a gesture never made.
    """
    return simulate_subjects(
        "talker", sample_talker, simulate_clip, strength, seed, subjects, seconds
    )


def sample_talker(rng: Generator) -> Talker:
    zoom = rng.uniform(0.42, 0.72)
    torso = rng.uniform(0.46, 0.54)
    return Talker(
        width=rng.uniform(0.88, 1.12),
        torso=torso,
        forearm=torso * rng.uniform(0.54, 0.58),
        wrists=rng.uniform([0.2, -0.07, -0.42], [0.26, 0.02, -0.34]),
        duration=rng.uniform(1.25, 1.5),
        amplitude=rng.uniform(0.9, 1.1),
        zoom=zoom,
        pelvis=np.array([rng.uniform(0.42, 0.58), zoom * (torso + 0.45) + rng.uniform(0.02, 0.12)]),
        resting_face=rng.normal(0, 0.4, len(EMOTIONS)) + 2 * (np.array(EMOTIONS) == "neutral"),
    )


def simulate_clip(talker: Talker, time: ndarray, strength: float, rng: Generator) -> Clip:
    script = sample_script(time, rng)
    # Project to the image, where the talker's left is on the right, and add the tracker's jitter.
    landmarks = compute_poses(talker, script, time, rng)
    pose = talker.pelvis + talker.zoom * landmarks[..., 1:] * [1, -1]  # (T, J, 2)
    pose += rng.uniform(-0.001, 0.001, pose.shape)
    margin = np.minimum(pose, 1 - pose).min(axis=2)  # (T, J) distance from the edge of the image
    visibility = 0.02 + 0.97 * apply_smoothstep(0.5 + margin / 0.06)

    affect = talker.resting_face + 0.25 * sample_smooth_noise(rng, time, 1.0, len(EMOTIONS))
    affect += rng.normal(0, 0.15, affect.shape)
    affect += compute_bursts(script, time, strength, rng)
    # The decoy has its own times as well as its own emotions: when the face moves is a cue too.
    affect += compute_bursts(sample_script(time, rng), time, 1 - strength, rng)
    interval = (time / 1.5 + rng.random()).astype(int)
    is_noise = (rng.random(interval[-1] + 1) < 0.1)[interval]
    affect[is_noise] = rng.normal(0, 1.5, (is_noise.sum(), len(EMOTIONS)))
    return Clip(pose, FPS, affect=affect, visibility=visibility, channel_names={"affect": EMOTIONS})


class Script(NamedTuple):
    starts: ndarray  # (N,)
    gestures: ndarray  # (N,) rows of GESTURES
    sizes: ndarray  # (N,) about 1


def sample_script(time: ndarray, rng: Generator) -> Script:
    count = int(time[-1] / 1.5) + 6
    starts = np.cumsum(rng.uniform(1.5, 3, count)) - 6
    return Script(starts, rng.integers(len(GESTURES), size=count), rng.uniform(0.85, 1.1, count))


def compute_bursts(script: Script, time: ndarray, probability: float, rng: Generator) -> ndarray:
    """Return the logits' bursts (T, 8). Each gesture has one with the given `probability`."""
    count = len(script.starts)
    starts = script.starts - LEADS[script.gestures] + rng.uniform(-0.05, 0.05, count)
    burst, age = find_latest_event(starts, time)
    heights = 5 * script.sizes * (rng.random(count) < probability)
    emotion = np.eye(len(EMOTIONS))[GESTURE_EMOTIONS[script.gestures[burst]]]
    return (heights[burst] * compute_pulse(age, 0.12, 0.15, 0.7))[:, None] * emotion


def compute_poses(talker: Talker, script: Script, time: ndarray, rng: Generator) -> ndarray:
    """Return the landmarks (T, J, 3) in the talker's own frame."""
    event, age = find_latest_event(script.starts, time)
    envelope = compute_pulse(age / talker.duration, 0.36, 0.2, 0.44)
    amount = talker.amplitude * script.sizes[event] * envelope
    noise = 0.005 * sample_smooth_noise(rng, time, 2.0, PEAKS.shape[1])
    posture = amount[:, None] * PEAKS[script.gestures[event]] + noise
    left_wrist, right_wrist, torso, head, shrug = np.split(posture, [3, 6, 9, 12], axis=1)

    chest_axes = compute_rotation(*torso.T)  # (3, T, 3) forward, left, up
    head_axes = compute_rotation(*(torso + head).T)
    sway = 0.003 * sample_smooth_noise(rng, time, 3.0, 1) * [0, 1, 0]
    pelvis = sway + torso[:, 2:] * [0, 0.15, 0]  # against a tilt
    neck = pelvis + (talker.torso + 0.12) * chest_axes[2]
    proportions = np.array([1, talker.width, 2 * talker.torso])
    points = {"nose": neck + 0.11 * head_axes[0] + 0.052 * head_axes[2]}
    for name, side, gesture in (("left", 1, left_wrist), ("right", -1, right_wrist)):
        mirror = np.array([1, side, 1])
        for part, offset in FACE.items():
            points[part.format(name)] = neck + np.einsum("a,atc->tc", mirror * offset, head_axes)
        for part, offset in LEG.items():
            sway_weight = 1 + offset[2] / 0.9  # the hips sway, the feet stay
            points[part.format(name)] = sway_weight * pelvis + proportions * mirror * offset
        outward = side * 0.18 * talker.width * chest_axes[1]
        shoulder = pelvis + (talker.torso + shrug) * chest_axes[2] + outward
        target = shoulder + mirror * (talker.wrists + gesture)
        bend = np.broadcast_to(mirror * [-0.4, 0.45, -1], target.shape)
        elbow, wrist = solve_two_bone_ik(shoulder, target, talker.forearm, bend)
        points |= {f"{name}_shoulder": shoulder, f"{name}_elbow": elbow, f"{name}_wrist": wrist}
        along = (wrist - elbow) / compute_length(wrist - elbow)
        across = side * along[:, [0, 2, 1]] * [0, -1, 1]  # a quarter turn in the image
        for part, (distance, width) in HAND.items():
            points[part.format(name)] = wrist + distance * along + width * across
    return np.stack([points[joint] for joint in MEDIAPIPE_JOINTS], axis=1)
