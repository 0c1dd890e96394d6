"""Simulated walkers: 3D bodies that stand, turn, walk and reach. Their gaze predicts their goal.

Every 2 to 3.5 s a walker sets out for a new goal, drawn without regard to the last, so one past has
many futures. The eyes go to that goal 1 to 1.5 s before the body does. The head waits until the
body is about to turn, so the eyes swing further from it than real eyes can: the cue is cleaner here
than in any recording.

The pelvis follows the route, the feet are planted along it, and knees and elbows bend to fit.
T is frames and N is goals; lengths are in metres and angles in radians.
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
    interpolate_rows,
    sample_smooth_noise,
    simulate_subjects,
    solve_two_bone_ik,
)
from sources.skeleton import concatenate_sides

SIDES = 1, -1  # left and right
JOINTS = (
    *("pelvis", "neck", "head", "nose"),
    *concatenate_sides("shoulder", "elbow", "wrist"),
    *concatenate_sides("hip", "knee", "ankle", "toe"),
)
PARENTS = (-1, 0, 1, 2, 1, 4, 5, 1, 7, 8, 0, 10, 11, 12, 0, 14, 15, 16)
WALK, REACH, STAND = range(3)
STANCE = 0.6  # the part of a stride for which a foot is on the floor
UP = np.array([0.0, 0.0, 1.0])


class Walker(NamedTuple):
    size: float  # 1 is about 1.72 m tall
    width: float  # of shoulders and hips
    shin: float  # and thigh
    forearm: float  # and upper arm
    speed: float
    cadence: float  # strides (two steps) a second
    arm_swing: float
    lean: float
    turn_time: float


class Route(NamedTuple):
    starts: ndarray  # (N,) when the body sets out for each goal
    goals: ndarray  # (N, 3)
    hand: ndarray  # (N,) which hand reaches for the goal: 1 left, -1 right, 0 neither
    position: ndarray  # (T, 3) on the floor under the pelvis
    heading: ndarray  # (T,)
    pace: ndarray  # (T,) 0 standing, 1 at the walker's usual speed


def simulate_walkers(
    strength: float = 1.0, seed: int = 0, subjects: int = 40, seconds: float = 36.0
) -> list[Clip]:
    """Two clips of `seconds` for each subject. `strength` changes `gaze` and nothing else.

    Each look is true with probability `strength`, and otherwise belongs to a route never walked.
    """
    return simulate_subjects(
        "walker", sample_walker, simulate_clip, strength, seed, subjects, seconds
    )


def sample_walker(rng: Generator) -> Walker:
    size, tempo = rng.uniform(0.9, 1.1), rng.uniform(0.85, 1.15)
    return Walker(
        size=size,
        width=size * rng.uniform(0.88, 1.12),
        shin=size * rng.uniform(0.41, 0.44),
        forearm=size * rng.uniform(0.27, 0.29),
        speed=1.05 * size * tempo,
        cadence=rng.uniform(0.88, 0.98) * tempo**0.5,
        arm_swing=rng.uniform(0.35, 0.7),
        lean=rng.uniform(0, 0.1),
        turn_time=rng.uniform(0.9, 1.2),
    )


def simulate_clip(walker: Walker, time: ndarray, strength: float, rng: Generator) -> Clip:
    frames = len(time)
    time = np.arange(frames + 8 * FPS) / FPS  # the last frames look at a goal beyond the clip
    route = plan_route(walker, time, rng)
    pose, head = compute_poses(walker, route, time, rng)
    look, true_angles = simulate_gaze(walker, route, time, rng)
    # The decoy has its own times as well as its own goals: when the eyes move is a cue too.
    # Its angles count from the true heading, which the pose shows anyway.
    _, decoy_angles = simulate_gaze(walker, plan_route(walker, time, rng), time, rng)
    is_true = rng.random(len(route.starts)) < strength
    angles = np.where(is_true[look, None], true_angles, decoy_angles)
    yaw, pitch = angles.T + rng.normal(0, 0.015, (2, len(time)))
    gaze = compute_rotation(route.heading + yaw, pitch)[0]
    return Clip(pose[:frames], FPS, gaze[:frames], head[:frames], parents=PARENTS, joints=JOINTS)


def plan_route(walker: Walker, time: ndarray, rng: Generator) -> Route:
    count = int(time[-1] / 2) + 4
    action = rng.choice([WALK, REACH, STAND], count, p=[0.68, 0.24, 0.08])
    duration = np.where(action == REACH, rng.uniform(3, 3.5, count), rng.uniform(2, 2.8, count))
    starts = np.cumsum(duration) - duration - rng.uniform(0, 2)
    turn = rng.uniform(-2.2, 2.2, count)
    facing = rng.uniform(0, 2 * np.pi) + np.cumsum(turn)
    paces = (action == WALK) * rng.uniform(0.92, 1.08, count)

    goal, age = find_latest_event(starts, time)
    turning = apply_smoothstep(age / walker.turn_time)
    heading = facing[goal] - (1 - turning) * turn[goal]
    pace = paces[goal - 1] + apply_smoothstep(age / 0.9) * (paces[goal] - paces[goal - 1])
    pace *= 1 - 0.7 * np.abs(turn[goal]) * turning * (1 - turning)  # slow down in a sharp turn
    position = np.cumsum(walker.speed / FPS * pace[:, None] * compute_rotation(heading)[0], axis=0)

    # A goal lies ahead of where the walker stops: on the floor, on a shelf, or far at eye level.
    arrival = np.searchsorted(time[:-1], starts + duration)  # at most the last frame
    ahead = np.choose(action, [1.0, 0.62, 3.0])
    height = np.choose(action, [0, rng.choice([0.5, 0.9, 1.35, 1.8], count), 1.6])
    offsets = ahead[:, None] * compute_rotation(facing)[0] + height[:, None] * UP
    goals = position[arrival] + walker.size * offsets
    return Route(starts, goals, (action == REACH) * np.sign(turn), position, heading, pace)


def compute_view_angles(walker: Walker, route: Route, point: ndarray) -> ndarray:
    """Return the yaw and pitch (T, 2) of `point` (T, 3), from the heading and the horizon."""
    x, y, z = (point - route.position - 1.6 * walker.size * UP).T
    yaw = (np.arctan2(y, x) - route.heading + np.pi) % (2 * np.pi) - np.pi
    return np.stack([yaw, np.arctan2(-z, np.hypot(x, y))], axis=1)


def simulate_gaze(
    walker: Walker, route: Route, time: ndarray, rng: Generator
) -> tuple[ndarray, ndarray]:
    """Return the index of the fixated goal (T,), and the gaze angles (T, 2) with random glances."""
    # The feet prepare a turn about 0.2 s before the pelvis starts it.
    look, _ = find_latest_event(route.starts - 0.2 - rng.uniform(1, 1.5, len(route.starts)), time)
    moment = (time / 0.25).astype(int)
    count = moment[-1] + 1
    glance = (rng.random((count, 1)) < 0.05) * rng.normal(0, [0.5, 0.2], (count, 2))
    return look, compute_view_angles(walker, route, route.goals[look]) + glance[moment]


def compute_foot(
    walker: Walker, route: Route, phase: ndarray, side: int
) -> tuple[ndarray, ndarray, ndarray]:
    """Return the ankle, the toe and the foot's direction, each (T, 3). `phase` counts strides."""
    stride, part = np.divmod(phase, 1)
    stride = stride.astype(int)
    # One footprint for each stride, beside the point that the pelvis passes while the foot is down.
    contact_phases = np.arange(stride[-1] + 2) + 0.25
    contact_frames = np.searchsorted(phase[:-1], contact_phases)  # at most the last frame
    yaws = route.heading[contact_frames]
    forward, left, _ = compute_rotation(yaws)
    ahead = 0.13 * walker.size * forward
    lateral = side * 0.085 * walker.width * left
    footprints = route.position[contact_frames] + ahead + lateral
    distances = compute_length(np.diff(footprints, axis=0))
    stride_length = np.minimum(distances[stride, 0], 1)  # 0 when standing still

    swing = np.maximum(part - STANCE, 0) / (1 - STANCE)
    toe = interpolate_rows(footprints[stride], footprints[stride + 1], apply_smoothstep(swing))
    toe[:, 2] = 0.045 * np.sqrt(stride_length) * np.sin(np.pi * swing)
    # The foot rolls over its toe.
    heel_lift = stride_length * compute_pulse(part - 0.33, 0.33, 0, 0.28)
    yaw = yaws[stride] + apply_smoothstep(swing) * np.diff(yaws)[stride] + 0.1 * side
    pointing = compute_rotation(yaw, 0.42 + 0.95 * heel_lift)[0]
    return toe - 0.17 * walker.size * pointing, toe, compute_rotation(yaw)[0]


def compute_poses(
    walker: Walker, route: Route, time: ndarray, rng: Generator
) -> tuple[ndarray, ndarray]:
    """Return the pose (T, J, 3) and the head's direction (T, 3)."""
    size, heading = walker.size, route.heading
    sway = sample_smooth_noise(rng, time, 1.5, 5)
    phase = rng.random() + np.cumsum(walker.cadence * (1 + 0.02 * sway[:, 0])) / FPS
    feet = {side: compute_foot(walker, route, phase + (side < 0) / 2, side) for side in SIDES}
    step = route.pace * np.cos(2 * np.pi * phase)  # positive while the left foot leads

    goal, age = find_latest_event(route.starts, time)
    reach = np.abs(route.hand[goal]) * compute_pulse(age - 0.55, 0.9, 0.55, 0.95)
    crouch = reach * np.maximum(1.25 - route.goals[goal, 2] / size, 0)  # for a low goal

    forward, left, _ = compute_rotation(heading)
    hips = 0.09 * walker.width * compute_rotation(heading - 0.08 * step)[1]
    shift = 0.02 * route.pace * np.sin(2 * np.pi * phase) + 0.006 * sway[:, 1]  # over the foot
    pelvis = route.position + shift[:, None] * left - 0.2 * crouch[:, None] * forward
    # The pelvis rides as high as both legs allow, so it bobs and the feet do not slide.
    max_height = np.full(len(time), np.inf)
    for side, (ankle, _, _) in feet.items():
        x, y, z = (ankle - pelvis - side * hips).T
        max_height = np.minimum(max_height, z + np.sqrt((1.985 * walker.shin) ** 2 - x**2 - y**2))
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(max_height, 2, "edge"), 3).T
    lowest = nearby.min(axis=0)  # the mean of three running minima is smooth, and never too high
    pelvis[:, 2] = (lowest[:-2] + lowest[1:-1] + lowest[2:]) / 3 - 0.45 * size * crouch**2

    lean = walker.lean + 0.04 * route.pace + 0.08 * reach + 1.1 * crouch + 0.01 * sway[:, 2]
    twist = 0.1 * step - 0.3 * reach * route.hand[goal]
    chest_forward, chest_left, chest_up = compute_rotation(heading + twist, lean)
    neck = pelvis + 0.52 * size * chest_up

    # The head goes part of the way to the goal, and only when the body is about to.
    head_goal, head_age = find_latest_event(route.starts - 0.2, time)
    before = compute_view_angles(walker, route, route.goals[np.maximum(head_goal - 1, 0)])
    after = compute_view_angles(walker, route, route.goals[np.maximum(head_goal, 0)])
    before[:, 0] = np.sin(before[:, 0])  # no jump if the old goal passes behind
    goal_angles = interpolate_rows(before, after, apply_smoothstep(head_age / 0.5))
    yaw, pitch = (0.45 * goal_angles + 0.03 * sway[:, 3:]).T
    face, _, head_up = compute_rotation(heading + yaw, pitch + 0.3 * crouch)
    head = neck + 0.18 * size * (chest_up + head_up) / compute_length(chest_up + head_up)
    joints = [pelvis, neck, head, head + 0.1 * size * face]

    for side in SIDES:
        shoulder = neck + side * 0.18 * walker.width * chest_left - 0.04 * size * chest_up
        swing = 0.06 + 0.06 * route.pace - 0.7 * side * walker.arm_swing * step  # against the leg
        straight = 1.95 - 0.25 * np.maximum(swing, 0)
        hanging = compute_rotation(heading, np.pi / 2 - swing)[0] * straight[:, None]
        wrist = shoulder + walker.forearm * hanging + side * 0.04 * left
        reach_weight = reach * (route.hand[goal] == side)
        arc = 0.4 * reach_weight * (1 - reach_weight)
        wrist = interpolate_rows(wrist, route.goals[goal], reach_weight)
        wrist += arc[:, None] * chest_forward
        bend = np.cross(chest_left, wrist - shoulder) + side * 0.15 * chest_left
        joints += [shoulder, *solve_two_bone_ik(shoulder, wrist, walker.forearm, bend)]
    for side, (ankle, toe, pointing) in feet.items():
        hip = pelvis + side * hips
        joints += [hip, *solve_two_bone_ik(hip, ankle, walker.shin, pointing + forward), toe]
    return np.stack(joints, axis=1), face
