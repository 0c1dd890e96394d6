"""The simulated bodies are valid, and each cue predicts the future according to its strength."""

from functools import cache

import numpy as np
import pytest

from sources.files import InputError
from sources.skeleton import MEDIAPIPE_JOINTS, get_mirror_order
from sources.talkers import simulate_talkers
from sources.walkers import JOINTS, PARENTS, simulate_walkers

for_each_simulator = pytest.mark.parametrize(
    ("simulate", "cue"), [(simulate_walkers, "gaze"), (simulate_talkers, "affect")]
)


@cache
def stack_stream(simulate, key, strength=1.0):
    """One stream of every clip: (clips, frames, ...)."""
    return np.stack([getattr(clip, key) for clip in simulate_clips(simulate, strength)])


@cache
def simulate_clips(simulate, strength):
    return simulate(strength, subjects=4, seconds=60)


def get_joint(name):
    return stack_stream(simulate_walkers, "pose")[:, :, JOINTS.index(name)]


def compute_heading():
    """The way a walker's hips face, as a complex number of size 1."""
    across = (get_joint("left_hip") - get_joint("right_hip")) @ [1, 1j, 0]
    return -1j * across / abs(across)


def measure_gain(past, cue, future):
    """The share of a linear forecast's squared error that the cue removes, on unseen subjects."""
    errors = []
    for inputs in ([past], [past, cue]):
        x = np.concatenate([np.ones_like(past[..., :1]), *inputs], axis=-1).astype(float)
        (fit_x, test_x), (fit_y, test_y) = (a.reshape(2, -1, a.shape[-1]) for a in (x, future))
        errors.append(
            np.mean((test_x @ np.linalg.lstsq(fit_x, fit_y, rcond=None)[0] - test_y) ** 2)
        )
    return 1 - errors[1] / errors[0]


def measure_gaze_gain(strength):
    """On how far the body turns in the next two seconds."""
    facing, now = compute_heading(), np.arange(15, 1740, 3)
    turned = np.unwrap(np.angle(facing))[..., None]
    gaze, head = (
        np.angle(stack_stream(simulate_walkers, key, strength) @ [1, 1j, 0] / facing)[:, now, None]
        for key in ("gaze", "head")
    )
    past = np.concatenate(
        [head, *(turned[:, now] - turned[:, now - lag] for lag in (1, 5, 15))], axis=-1
    )
    return measure_gain(past, gaze, turned[:, now + 60] - turned[:, now])


def measure_affect_gain(strength):
    """On where the wrists are 0.8 s later."""
    wrists = stack_stream(simulate_talkers, "pose")[:, :, [15, 16]].reshape(8, -1, 4)
    wrists, affect = (
        a - np.median(a, axis=1, keepdims=True)
        for a in (wrists, stack_stream(simulate_talkers, "affect", strength))
    )
    now = np.arange(15, 1770, 3)
    past = np.concatenate([wrists[:, now - lag] for lag in (0, 3, 15)], axis=-1)
    return measure_gain(past, sum(affect[:, now - lag] for lag in range(6)), wrists[:, now + 24])


@pytest.mark.parametrize("measure", [measure_gaze_gain, measure_affect_gain])
def test_cue_gain_increases_with_strength(measure):
    none, half, full = (measure(strength) for strength in (0.0, 0.5, 1.0))
    assert none < 0.02 < half < full - 0.1
    assert full > 0.4


@for_each_simulator
def test_strength_changes_only_the_cue(simulate, cue):
    for key in simulate_clips(simulate, 1.0)[0].get_streams():
        for strength in (0.0, 0.5):
            assert np.array_equal(
                stack_stream(simulate, key), stack_stream(simulate, key, strength)
            ) == (key != cue)


@for_each_simulator
def test_decoy_cue_matches_true_cue_statistics(simulate, cue):
    true, decoy = (stack_stream(simulate, cue, strength) for strength in (1.0, 0.0))
    if cue == "gaze":
        true, decoy = (np.angle(gaze @ [1, 1j, 0] / compute_heading()) for gaze in (true, decoy))
    assert decoy.std() == pytest.approx(true.std(), rel=0.15)
    assert np.diff(decoy, axis=1).std() == pytest.approx(np.diff(true, axis=1).std(), rel=0.15)


@for_each_simulator
def test_seed_is_deterministic(simulate, cue):
    first, again, other = (simulate(seed=seed, subjects=1, seconds=2)[0] for seed in (3, 3, 4))
    for key in ("pose", cue):
        assert np.array_equal(getattr(first, key), getattr(again, key))
        assert not np.allclose(getattr(first, key), getattr(other, key))


@pytest.mark.parametrize(
    ("simulate", "kind"), [(simulate_walkers, "walker"), (simulate_talkers, "talker")]
)
def test_clips_have_subject_and_simulated_source(simulate, kind):
    clips = simulate_clips(simulate, 1.0)
    assert [clip.subject for clip in clips] == [f"{kind}0{number // 2}" for number in range(8)]
    assert len({clip.name for clip in clips}) == 8
    assert {(clip.source, clip.fps, len(clip)) for clip in clips} == {
        (f"simulated {kind}s", 30, 1800)
    }


@pytest.mark.parametrize(
    "settings",
    [{"strength": 1.5}, {"strength": np.nan}, {"seed": -1}, {"subjects": 0}, {"seconds": 0}],
)
def test_invalid_settings_are_refused(settings):
    with pytest.raises(InputError, match="simulated walkers"):
        simulate_walkers(**settings)


def test_bone_lengths_are_constant_per_subject():
    pose = stack_stream(simulate_walkers, "pose")
    bones = np.linalg.norm(pose[:, :, 1:] - pose[:, :, PARENTS[1:]], axis=-1)
    assert (
        np.ptp(bones.reshape(4, -1, len(JOINTS) - 1), axis=1).max() < 2e-5
    )  # float32, metres from the origin
    assert np.ptp(bones[:, 0].sum(axis=-1)) > 0.1
    assert JOINTS[get_mirror_order(JOINTS)[JOINTS.index("left_knee")]] == "right_knee"


def test_feet_keep_ground_contact_without_skating():
    assert stack_stream(simulate_walkers, "pose")[..., 2].min() == 0
    toes = np.stack([get_joint("left_toe"), get_joint("right_toe")])
    down = toes[..., 2] == 0
    assert down.any(axis=0).all()
    assert (
        np.linalg.norm(np.diff(toes, axis=2), axis=-1)[down[..., 1:] & down[..., :-1]].max() < 1e-5
    )


def test_arms_swing_against_legs_and_knees_bend_forward():
    def project_forward(vectors):
        return (vectors @ [1, 1j, 0] / compute_heading()).real.ravel()

    arms, legs = (
        project_forward(get_joint(f"left_{part}") - get_joint(f"right_{part}"))
        for part in ("wrist", "ankle")
    )
    assert np.corrcoef(arms, legs)[0, 1] < -0.6
    assert (
        project_forward(
            get_joint("left_knee") - (get_joint("left_hip") + get_joint("left_ankle")) / 2
        ).min()
        > 0
    )


def test_gaze_and_head_are_unit_vectors():
    for key in ("gaze", "head"):
        assert np.allclose(np.linalg.norm(stack_stream(simulate_walkers, key), axis=-1), 1)
    nose = get_joint("nose") - get_joint("head")
    assert np.allclose(
        nose / np.linalg.norm(nose, axis=-1)[..., None],
        stack_stream(simulate_walkers, "head"),
        atol=1e-4,
    )


def test_talker_orientation_and_visibility():
    pose, visibility = (
        stack_stream(simulate_talkers, "pose"),
        stack_stream(simulate_talkers, "visibility"),
    )
    nose, left, right = (
        pose[:, :, MEDIAPIPE_JOINTS.index(name)] for name in ("nose", "left_hip", "right_hip")
    )
    assert (left[..., 0] > right[..., 0]).all() and (nose[..., 1] < left[..., 1]).all()
    outside = (abs(pose - 0.5) > 0.5).any(axis=-1)
    assert visibility[outside].max() < 0.51 and visibility[~outside].min() > 0.5
