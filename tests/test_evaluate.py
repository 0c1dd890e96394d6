"""evaluate.py on other programs' forecasts, on mixed families, and as a CSV file."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import make_argv, make_flags

import evaluate
import train
from sources.files import InputError

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def score_sources(*arguments):
    evaluate.main(make_argv(*arguments, "--json", "scores.json"))
    return json.loads(Path("scores.json").read_bytes())


def test_saved_forecasts_score_like_their_run(gaze_run):
    expected = score_sources(gaze_run, "--samples", 3, "--test-windows", 9, "--save", "saved.npz")
    assert np.load("saved.npz")["cue"].shape == (9, 8, 3)
    alone = score_sources("saved.npz")
    keys = "ade", "fde", "energy", "mpjpe_400ms", "stretch", "slide"
    assert [alone[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)
    assert "mmade" not in alone
    both = score_sources("saved.npz", gaze_run, "--samples", 3)
    assert both["saved.npz"]["mmade"] == pytest.approx(both[str(gaze_run)]["mmade"], rel=1e-4)


def test_bare_arrays_are_scored_without_frame_rate():
    truth = np.ones((5, 4, 2, 3))
    np.savez("mine.npz", past=0 * truth, truth=truth, futures=truth[:, None] + np.array([3, 4, 0]))
    scores = score_sources("mine.npz")
    assert scores["mpjpe"] == pytest.approx(5) and not any(key.endswith("ms") for key in scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"futures": np.ones((5, 4, 2, 3))}, r"expected \(N, K, F, J, C\)"),
        ({"futures": np.full((5, 1, 4, 2, 3), np.nan)}, "finite numbers"),
        ({"past": np.ones((4, 4, 2, 3))}, "past has shape"),
    ],
)
def test_malformed_forecasts_are_refused(change, message):
    truth = np.ones((5, 4, 2, 3))
    np.savez("mine.npz", **{"past": truth, "truth": truth, "futures": truth[:, None]} | change)
    with pytest.raises(InputError, match=f"mine.npz: .*{message}"):
        evaluate.main(["mine.npz"])


def test_save_preserves_another_programs_forecasts(gat_run):
    truth = np.ones((5, 4, 2, 3))
    np.savez("theirs.npz", past=truth, truth=truth, futures=truth[:, None])
    with pytest.raises(InputError, match="not an output of this kind"):
        evaluate.main(make_argv(gat_run, "--save", "theirs.npz"))


def test_file_with_other_windows_is_refused(gat_run):
    evaluate.main(make_argv(gat_run, "--save", "saved.npz"))
    arrays = dict(np.load("saved.npz"))
    np.savez("other.npz", **arrays | {"truth": arrays["truth"] + 0.01})
    with pytest.raises(InputError, match="different test windows"):
        evaluate.main(make_argv(gat_run, "other.npz"))


def test_both_families_share_one_csv_table(data, gat_run):
    alone = score_sources(shutil.copytree(gat_run, "=gat"))
    train.main(make_flags(data, "--out", "1e3", model="mlp"))
    evaluate.main(["=gat", "1e3", "--csv", "table.csv"])
    with open("table.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["run"] for row in rows] == ["'=gat", "'1e3", "zero velocity", "constant velocity"]
    assert float(rows[0]["mpjpe"]) == pytest.approx(alone["mpjpe"])
    assert float(rows[0]["ade"]) == pytest.approx(float(rows[0]["energy"]))  # of one future
