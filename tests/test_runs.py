"""A run survives interruptions, concurrent trainings and mistyped paths, and no file is lost."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    FINISHED_FILES,
    assert_same_run,
    get_scored_pasts,
    interrupt_training,
    list_names,
    make_argv,
    make_flags,
    read_metrics,
    write_recording,
    write_subjects,
)
from PIL import Image

import evaluate
import sample
import train
from sources.files import PICTURE_SIGNATURE, InputError, write_atomically
from support.checkpoints import load_checkpoint
from support.cli import flag

pytestmark = pytest.mark.usefixtures("in_empty_directory")

# Resuming -----------------------------------------------------------------------------------------


@pytest.mark.parametrize(("model", "optimizer"), [("gat", "adam-ema"), ("gazemodiff", "muon")])
def test_resume_after_interrupt_is_exact(data, model, optimizer):
    argv = make_flags(data, "--optimiser", optimizer, model=model, steps=12)
    directory = Path("runs", f"{model}-16")
    assert interrupt_training(argv, at_step=12).endswith(f"--resume --out {directory}")
    assert list_names(directory) == {"checkpoint.pt"}
    assert load_checkpoint(directory)["history"][-1]["step"] == 10
    whole = train.main(argv)
    assert train.main([*argv, "--resume"]) == directory != whole
    assert_same_run(directory, whole)


def test_interrupted_save_keeps_previous_checkpoint(data, monkeypatch):
    def interrupt_fsync(_):
        if Path("run/checkpoint.pt").exists():
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt_fsync)
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        train.main(make_flags(data, "--out", "run"))
    assert list_names("run") == {"checkpoint.pt"} and len(load_checkpoint("run")["history"]) == 1


def test_resume_follows_moved_data_and_refuses_changes(data, gat_run):
    interrupt_training(
        make_flags(shutil.copytree(data, "here"), "--out", "run", steps=21), at_step=21
    )
    resume = ["--resume", "--out", "run", "--device", "cpu"]
    with pytest.raises(InputError, match="started with --batch 2, so it cannot be resumed with 3"):
        train.main([*resume, "--batch", "3"])
    Path("here").rename("there")
    with pytest.raises(InputError, match="say where with --data"):
        train.main(resume)
    with pytest.raises(InputError, match="has changed"):
        train.main([*resume, "--data", str(write_subjects("other", range(1, 4)))])
    assert_same_run(train.main([*resume, "--data", "there"]), gat_run)


@pytest.mark.parametrize("edit", [{"affect": np.ones((90, 4))}, {"affect": None}, {"fps": 31}])
def test_resume_refuses_edited_cues(edit):
    interrupt_training(make_flags(write_subjects("data"), "--out", "run"))
    write_recording("data/person 1/take.npz", 1, **edit)
    with pytest.raises(InputError, match="person 1/take has other cues or another rate"):
        train.main(["--resume", "--out", "run"])


def test_resume_selects_newest_matching_run(data):
    for age, seed in enumerate((1, 1, 2)):
        interrupt_training(make_flags(data, "--seed", seed))
        os.utime(sorted(Path("runs").iterdir())[-1] / "checkpoint.pt", (age, age))
    directories = [train.main(make_flags(data, "--seed", 1, "--resume")).name for _ in range(3)]
    assert directories == ["gat-16-2", "gat-16", "gat-16-4"]


def test_unfinished_run_is_labelled(data, gat_run, capsys):
    interrupt_training(make_flags(data, "--out", "runs/a", steps=12), at_step=11)
    capsys.readouterr()
    evaluate.main(make_argv(gat_run, "runs/a"))
    assert capsys.readouterr().out.count("unfinished: step 10 of 12") == 1
    sample.main(["runs/a", "--out", "next.npz"])
    assert "unfinished: step 10 of 12" in capsys.readouterr().out
    evaluate.main(["runs/a", "--json", "metrics.json"])
    assert "unfinished" in read_metrics(".")
    assert train.main(make_flags(data, "--resume", steps=12)) == Path("runs/a")
    assert "unfinished" not in read_metrics("runs/a")


def test_seed_determines_result(data):
    runs = [make_flags(data, "--seed", seed, model="gazemodiff", steps=2) for seed in (1, 1, 2)]
    a, b, c = (read_metrics(train.main(argv)) for argv in runs)
    assert a == b != c


# Directories and files ----------------------------------------------------------------------------


def test_overwrite_keeps_old_run_until_first_checkpoint(data, gat_run):
    run = shutil.copytree(gat_run, Path("run"))
    shutil.copy(write_signed_picture(), run / "forecast.gif")
    (run / "notes.txt").write_bytes(b"mine")
    failures = {
        "already holds a run": make_flags(data, "--out", run),
        "is a file": make_flags(data, "--out", run / "notes.txt"),
        "no such file": make_flags("nowhere", "--out", run, "--overwrite"),
        "not finite": make_flags(data, "--out", run, "--overwrite", "--lr", 1e30, steps=9),
    }
    for cause, argv in failures.items():
        with pytest.raises(InputError, match=cause):
            train.main(argv)
        assert_same_run(run, gat_run)
    hint = interrupt_training(make_flags(data, "--out", run, "--overwrite"))
    assert "--resume" not in hint and "is as it was" in hint  # that would resume the old run
    assert_same_run(run, gat_run)
    train.main(make_flags(data, "--out", run, "--overwrite"))
    assert (
        list_names(run) == FINISHED_FILES | {"notes.txt"}
        and load_checkpoint(run)["settings"]["steps"] == 1
    )


def write_signed_picture():
    Image.new("P", (1, 1)).save("drawn.gif", comment=PICTURE_SIGNATURE)
    return "drawn.gif"


@pytest.mark.parametrize("extra", [[], ["--overwrite"], ["--resume"]])
def test_run_directory_is_locked(data, extra, monkeypatch):
    argv, fit = make_flags(data, "--out", "run"), train.fit

    def start_second_training(*arguments):
        monkeypatch.setattr(train, "fit", fit)
        with pytest.raises(InputError, match="another training is running there"):
            train.main([*argv, *extra])
        fit(*arguments)

    monkeypatch.setattr(train, "fit", start_second_training)
    assert list_names(train.main(argv)) == FINISHED_FILES


@pytest.mark.parametrize("name", ["checkpoint.pt", "metrics.json", "curves.png", "forecast.png"])
def test_training_preserves_foreign_files(data, name):
    Path(name).write_bytes(b"mine")
    with pytest.raises(InputError, match=name):
        train.main(make_flags(data, "--out", ".", "--overwrite"))
    assert list_names(".") == {name} and Path(name).read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("script", "flag", "name"),
    [
        (evaluate, "--save", "take.npz"),
        (evaluate, "--json", "take.npz"),
        (evaluate, "--json", "mine.json"),
        (evaluate, "--save", "forecast.npz"),
        (sample, "--out", "take.npz"),
        (sample, "--out", "photo.png"),
    ],
)
def test_output_preserves_file_of_other_kind(gat_run, script, flag, name):
    write_recording("take.npz", 0)
    Path("mine.json").write_text('{"windows": 3}', encoding="utf-8")
    Image.new("RGB", (1000, 60)).save("photo.png")
    sample.main(make_argv(gat_run, "--out", "forecast.npz"))
    before = Path(name).read_bytes()
    with pytest.raises(InputError, match=name):
        script.main(make_argv(gat_run, flag, name))
    assert Path(name).read_bytes() == before


def test_outputs_replace_same_kind_and_are_not_read_as_data():
    first = train.main(make_flags(write_subjects("data"), "--out", "data/run"))
    for directory in ("data", "data", "data/person 0", "data/results"):
        sample.main(make_argv(first, "--out", f"{directory}/next.npz"))
        evaluate.main(
            make_argv(first, "--save", f"{directory}/all.npz", "--json", f"{directory}/all.json")
        )
    second = train.main(make_flags("data"))
    assert load_checkpoint(second)["split"] == load_checkpoint(first)["split"]
    assert_same_run(first, second)
    assert get_scored_pasts(first) == get_scored_pasts(first, "--data", "data")


def test_invalid_checkpoints_are_refused(gat_run):
    class Touch:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    whole, checkpoint = (gat_run / "checkpoint.pt").read_bytes(), load_checkpoint(gat_run)
    flipped = bytearray(whole)
    flipped[len(whole) // 2 : len(whole) // 2 + 999] = bytes(999)
    cases = [
        (b"", "damaged"),
        (whole[:-100], "damaged"),
        (bytes(flipped), "damaged"),
        (checkpoint | {"history": Touch()}, "damaged"),
        (checkpoint["weights"], "not a motioncue checkpoint"),
        (checkpoint | {"format": 7}, "format 7, but .* reads 1 to 3"),
        (checkpoint | {"weights": {}}, "do not fit"),
    ]
    for number, (content, cause) in enumerate(cases):
        path = Path(f"{number}.pt")
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(InputError, match=f"{path}: .*{cause}"):
            sample.load(path)
    assert not Path("ran").exists()


def test_run_files_and_inputs_are_never_outputs(gat_run):
    run = shutil.copytree(gat_run, Path("run"))
    Path("link.json").symlink_to(run / "metrics.json")
    sample.main(make_argv(run, "--out", "n.npz"))
    before = {path: path.read_bytes() for path in (Path("n.npz"), run / "metrics.json")}
    for script, *arguments in (
        (evaluate, "--json", run / "metrics.json"),
        (evaluate, "--json", "link.json"),
        (sample, "--out", run / "forecast.png"),
        (sample, "--input", "n.npz", "--out", "./n.npz"),
    ):
        with pytest.raises(InputError, match=r"own files|is an input"):
            script.main(make_argv(run, *arguments))
    assert before == {path: path.read_bytes() for path in before}


def test_overwrite_without_out_replaces_run_of_same_command(data):
    other_data = write_subjects("other", range(5, 8))
    first, second = train.main(make_flags(data)), train.main(make_flags(other_data))
    before = (first / "checkpoint.pt").read_bytes()
    assert train.main(make_flags(other_data, "--overwrite")) == second
    assert train.main(make_flags(data, "--overwrite", "--seed", 5)) not in (first, second)
    assert (first / "checkpoint.pt").read_bytes() == before


def test_training_keeps_temporary_file_of_another_command(data):
    with write_atomically(Path("run/forecast.gif")) as temporary:
        temporary.write_bytes(b"half")
        train.main(make_flags(data, "--out", "run"))
        assert temporary.read_bytes() == b"half"


def test_path_and_numpy_settings_round_trip(data, monkeypatch):
    @dataclass(frozen=True)
    class Settings(train.Settings):
        notes: Path = flag(Path("notes"), "a path")  # noqa: RUF009
        gain: float = flag(np.float32(0.5), "a NumPy number")

    monkeypatch.setattr(train, "Settings", Settings)
    interrupt_training(argv := make_flags(data, steps=11), at_step=11)
    settings = sample.load(train.main([*argv, "--resume"])).settings
    assert (settings.notes, settings.gain) == (Path("notes"), 0.5)
    assert list_names("runs") == {"gat-16"}
