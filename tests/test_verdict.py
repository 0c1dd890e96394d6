"""The verdict against printed tables, and on simulated scores whose truth is known."""

import numpy as np
import pytest

from support.reporting import compare_errors, compute_t_quantile


def compare_with_100(changes):
    return compare_errors(
        [{name: 100 + change for name, change in values.items()} for values in changes],
        [dict.fromkeys(values, 100.0) for values in changes],
    )


def simulate_verdicts(subjects, folds, seeds, gain, count):
    """Subjects and trainings are equally noisy, and each score has half as much noise again."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(count):
        change = rng.normal(size=subjects) + rng.normal(size=(seeds * folds, 1)) - gain
        change += rng.normal(size=change.shape) / 2
        tested = [dict([*enumerate(values)][n % folds :: folds]) for n, values in enumerate(change)]
        verdicts.append(compare_with_100(tested).verdict)
    return np.array(verdicts)


@pytest.mark.parametrize(("freedom", "expected"), [(1, 12.706), (2, 4.303), (30, 2.042)])
def test_t_quantile_matches_published_table(freedom, expected):
    assert compute_t_quantile(freedom) == pytest.approx(expected, abs=5e-4)


def test_interval_matches_students_sleep_data():
    gains = dict(enumerate([-1.2, -2.4, -1.3, -1.3, 0.0, -1.0, -1.8, -0.8, -4.6, -1.4]))
    found = compare_with_100([gains, gains])
    assert found[:3] == pytest.approx([1.58, 0.7001, 2.4599], abs=1e-4)
    assert found.format_sentence("gaze") == "gaze helps (gain +1.6%, 95% interval +0.7% to +2.5%)"
    null = compare_with_100(2 * [{name: gain + 1.58 for name, gain in gains.items()}])
    assert "gaze gains less than 0.9% here" in null.format_sentence("gaze")
    hurts = compare_with_100(2 * [{name: -gain for name, gain in gains.items()}])
    assert (found.verdict, hurts.verdict, null.verdict) == ("helps", "hurts", "cannot tell")


@pytest.mark.parametrize("design", [(6, 1, 3), (6, 1, 2), (18, 3, 2), (18, 4, 1), (18, 6, 1)])
def test_false_positive_rate_is_below_5_percent(design):
    assert np.mean(simulate_verdicts(*design, gain=0, count=2000) != "cannot tell") <= 0.05


@pytest.mark.parametrize("design", [(18, 3, 2), (18, 4, 1), (18, 6, 1)])
def test_true_gain_is_detected(design):
    assert np.mean(simulate_verdicts(*design, gain=3, count=200) == "helps") > 0.85


@pytest.mark.parametrize("design", [(18, 1, 1), (4, 1, 3)])
def test_one_training_or_four_subjects_give_no_verdict(design):
    assert set(simulate_verdicts(*design, gain=50, count=5)) == {"cannot tell"}
