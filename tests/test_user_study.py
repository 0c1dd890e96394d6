"""The page and its key against the runs' forecasts, and the tally against known results."""

import codecs
import csv
import itertools
import json
import re
import shutil

import numpy as np
import pytest
import torch

import train
from experiments import user_study
from experiments.user_study import main
from sources.clip import Clip, write_clip
from sources.files import InputError
from support.forecasters import Sampling
from support.runs import load


def list_runs(root):
    return [str(root / "secret-humanmac"), str(root / "secret-pose")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A stochastic run, a deterministic run, and their study."""
    root, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    translation = np.arange(300)[:, None, None] * [0.01, 0, 0]
    for subject in ("secret-a", "secret-b", "secret-c"):
        pose = rng.random((3, 3)) + translation + 0.01 * rng.random((300, 3, 3))
        write_clip(Clip(pose, 30, parents=(-1, 0, 1)), root / "data" / subject / "take.npz")
    flags = "--steps 2 --observe 15 --horizon 5 --val-fraction 0 --test-windows 1 --device cpu"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("draw_curves", "draw_forecast"):  # slower than these trainings
            patch.setattr(f"support.plotting.{name}", lambda *_, **__: None)
        for model, run in zip(("humanmac", "pose"), list_runs(root)):
            train.main([*flags.split(), "--model", model, "--data", f"{root}/data", "--out", run])
    main(["make", *list_runs(root), "--out", str(root / "out"), "--device", "cpu"])
    return root


def read_study(root):
    page = (root / "out/study.html").read_text(encoding="utf-8")
    content = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    return page, content, user_study.read_key(root / "out/key.json")


def test_page_is_offline_and_names_no_method(root):
    page, content, key = read_study(root)
    assert not re.search(r"secret|humanmac|https?:|src=|innerHTML", page, re.IGNORECASE)
    assert content["study"] == key["study"] and not content["simulated"]
    fields = {name for question in content["questions"] for name in question}
    assert fields == {"context", "truth", "rows", "bones", "dots"}


def test_key_identifies_the_run_in_each_row(root):
    _, content, key = read_study(root)
    assert len(set(key["windows"])) == len(content["questions"]) == 18
    runs = [load(run, "cpu") for run in list_runs(root)]
    past, cue, truth = runs[0].test_windows()[torch.tensor(key["windows"])]
    forecasts = [run.predict_frames(past, cue, Sampling(10)).numpy() for run in runs]
    futures = np.stack(np.broadcast_arrays(*forecasts), axis=1)
    for index, (question, order) in enumerate(zip(content["questions"], key["rows"], strict=True)):
        assert np.shape(question["rows"]) == (2, 10, 5, 3, 3)
        # The camera is the one affine map from the recording to the page.
        points = np.concatenate([past[index], truth[index]]).reshape(-1, 3)
        projected = np.reshape(question["context"] + question["truth"], (-1, 3))
        camera = np.linalg.lstsq(np.c_[points, np.ones(len(points))], projected)[0]
        expected = futures[index][order] @ camera[:3] + camera[3]
        error, swapped_error = (abs(x - question["rows"]).max() for x in (expected, expected[::-1]))
        assert error < 1.5 < swapped_error


@pytest.mark.parametrize("method_count", [2, 3])
def test_rows_are_shuffled_and_balanced(method_count):
    rngs = map(np.random.default_rng, (0, 1))
    orders, others = (user_study.sample_row_orders(18, method_count, rng) for rng in rngs)
    assert (np.sort(orders) == np.arange(method_count)).all() and (orders != others).any()
    assert all((np.bincount(row) == 18 // method_count).all() for row in orders.T)


@pytest.mark.parametrize(("aspect", "corner"), [(None, [385, 385]), (16 / 9, [385, 216])])
def test_2d_body_keeps_its_aspect_and_is_centred_on_visible_joints(aspect, corner):
    pose = np.tile([[0.4, 0.2], [0.6, 0.4], [0.5, 3.0]], (4, 1, 1))
    clip = Clip(pose, 30, visibility=np.tile([1, 1, 0], (4, 1)), parents=(-1, 0, 1))
    question = user_study.build_question(clip, 2, pose[None, None, 2:], aspect)
    assert question["truth"][0][1] == corner and question["bones"] == [[0, 1]]


def test_make_refuses_invalid_arguments(root):
    first, second = list_runs(root)
    for output in ("out", "out/key.json"):
        with pytest.raises(InputError, match="not an empty directory"):
            main(["make", first, second, "--out", str(root / output)])
    for arguments, message in (
        ([first], "at least two"),
        ([first, first + "/"], "only once"),
        ([first, first + "/checkpoint.pt"], "only once"),
        ([first, second, "--sequences", "20"], "only 19 test windows"),
    ):
        with pytest.raises(InputError, match=message):
            main(["make", *arguments, "--out", str(root / "new")])
    assert not (root / "new").exists()


def test_make_refuses_an_unfinished_run(root, tmp_path):
    first, second = list_runs(root)
    checkpoint = torch.load(f"{first}/checkpoint.pt", weights_only=True)
    torch.save(checkpoint | {"steps": 9}, tmp_path / "checkpoint.pt")
    with pytest.raises(InputError, match="not a finished run"):
        main(["make", str(tmp_path), second, "--out", str(tmp_path / "out")])


def test_sign_flip_p_equals_brute_force():
    differences = [4, -2, 0, 6, 6, 1, 3]
    totals = np.array(list(itertools.product((-1, 1), repeat=len(differences)))) @ differences
    assert user_study.compute_sign_flip_p(differences) == np.mean(abs(totals) >= sum(differences))


def test_holm_correction():
    corrected = user_study.apply_holm_correction([0.04, 0.01, 0.03, 0.9])
    assert corrected == pytest.approx([0.09, 0.04, 0.09, 0.9])


KEY = {
    "study": "s",
    "data": "simulated walkers",
    "methods": ["@first", "second"],
    "rows": [[0, 1], [1, 0], [1, 0]],
}


def write_answers(directory, participants, **changes):
    """All choose the second method for realism, and the top row for precision."""
    (directory / "key.json").write_text(json.dumps(KEY))
    for index, name in enumerate(participants):
        answers = [{"realism": row, "precision": 1} for row in (2, 1, 1)]
        content = {"study": "s", "participant": name, "sitting": str(index), "answers": answers}
        (directory / f"{index}.json").write_text(json.dumps(content | (changes if index else {})))
    return sorted(map(str, directory.glob("*.json")))


@pytest.mark.parametrize(
    ("count", "expected"),  # p = 2 / 2^count, doubled for two tests
    [(7, "0.0156, corrected 0.0312: second is preferred"), (3, "0.25, corrected 0.5: cannot tell")],
)
def test_tally_tests_over_participants(tmp_path, capsys, count, expected):
    main(["tally", *write_answers(tmp_path, "abcdefg"[:count])])
    output = capsys.readouterr().out
    assert f"simulated walkers; participants: {count}" in output
    assert "@first: 0.0% of the votes for realism, 33.3% for precision" in output
    assert f"realism: 0 for @first, {count} for second\n  p = {expected}" in output


def test_tally_accepts_a_directory_and_counts_identical_downloads_once(tmp_path, capsys):
    main(["tally", *write_answers(tmp_path, ["Ann", "Bo"])])
    expected = capsys.readouterr().out
    shutil.copy(tmp_path / "0.json", tmp_path / "0 (1).json")
    (tmp_path / "0 (2).json").write_text((tmp_path / "0.json").read_text().replace("Ann", "ann"))
    (tmp_path / "._0.json").write_text("macOS metadata")
    main(["tally", str(tmp_path)])
    assert capsys.readouterr().out == expected and "participants: 2" in expected


def test_csv_has_a_bom_and_keeps_names_as_text(tmp_path):
    files, path = write_answers(tmp_path, ["=1+1", ' -2,"Zoë"\n']), tmp_path / "votes.csv"
    for _ in range(2):  # the second table replaces the first
        main(["tally", *files, "--csv", str(path)])
    assert path.read_bytes().startswith(codecs.BOM_UTF8)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row[1:] for row in csv.reader(file)]
    assert rows[0] == ["participant", "method", "realism", "precision"]
    assert rows[1:3] == [["'=1+1", "'@first", "0", "1"], ["'=1+1", "second", "3", "2"]]
    assert rows[3][0] == '\' -2,"Zoë"\n'


def test_csv_does_not_replace_a_recording(tmp_path, capsys):
    (path := tmp_path / "webcam.csv").write_bytes(b"frame,x0,y0\n0,0.5,0.5\n")
    with pytest.raises(InputError, match=r"webcam\.csv: exists"):
        main(["tally", *write_answers(tmp_path, "ab"), "--csv", str(path)])
    assert path.read_bytes() == b"frame,x0,y0\n0,0.5,0.5\n" and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"study": "other"}, "another study"),
        ({"answers": []}, "another study"),
        ({"sitting": "0"}, "same session"),
        ({"participant": " ANN"}, "same name"),
        (
            {"participant": "Ann", "sitting": "0", "answers": [{"realism": 1, "precision": 1}] * 3},
            r"1\.json: differs from .*0\.json",
        ),
        ({"answers": [{"realism": 0, "precision": 1}] * 3}, "sequence 1 .* row for realism"),
        ({"answers": [{"realism": 1}] * 3}, "for precision"),
        ({"answers": None}, "damaged"),
    ],
)
def test_tally_refuses_invalid_answers(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        main(["tally", *write_answers(tmp_path, ["Ann", "Bo"], **changes)])


@pytest.mark.parametrize("rows", [[], [[0, 0]], [[0, "1"]], [1], None])
def test_tally_refuses_a_damaged_key(tmp_path, rows):
    (tmp_path / "key.json").write_text(json.dumps(KEY | {"rows": rows}))
    with pytest.raises(InputError, match="not a study's key"):
        main(["tally", str(tmp_path)])


def test_tally_needs_a_key_and_answers(tmp_path):
    with pytest.raises(InputError, match="--key"):
        main(["tally", str(tmp_path)])
    with pytest.raises(InputError, match="holds no answers"):
        main(["tally", *write_answers(tmp_path, [])])
