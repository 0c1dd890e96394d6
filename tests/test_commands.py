"""The scripts as processes. Each costs seconds of imports, so one process shows several things."""

import io
import itertools
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
import torch
from helpers import (
    ENVIRONMENT,
    FINISHED_FILES,
    assert_same_run,
    list_names,
    make_argv,
    make_flags,
)

import train
from support import ROOT, SCRIPTS, cli
from support.cli import Progress

pytestmark = pytest.mark.usefixtures("in_empty_directory")
MODEL_FILES = ("dct", "gat_fusion", "gated_affect", "diffusion")


@pytest.fixture
def script(monkeypatch):
    """Run a script's file in this process, and return what it prints."""

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", make_argv(name, *arguments))
        monkeypatch.setattr(sys, "stdout", io.StringIO())
        runpy.run_path(str(ROOT / name), run_name="__main__")
        return sys.stdout.getvalue()

    return run_script


def test_scripts_run_as_commands(script, data):
    assert "3 clips" in script("datasets.py", data, "--out", "clips")
    output = script("train.py", *make_flags("clips"))
    assert "zero velocity" in output and f"python sample.py {Path('runs/gat-16')}" in output
    assert "constant velocity" in script("evaluate.py", "runs/gat-16")
    assert "wrote next.npz" in script("sample.py", "runs/gat-16", "--out", "next.npz")


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("datasets.py nowhere", "nowhere: no such file or directory"),
        ("train.py --model gat --batch 10000000", "argument --batch: must be from 1 to 4096"),
        ("train.py --model gat --lr nan", "argument --lr: must be at least"),
        ("train.py --model gat --device tpu", "--device tpu: not available here"),
        ("train.py --model gat --starts 5", "--starts: --model gat has no such option"),
        ("train.py --model gat --fold 3 --folds 3", "--fold 3 counts from 0"),
        ("train.py --model mlp --recipe paper", "mlp is in neither paper"),
        ("train.py --model pose --cue gaze", "--cue gaze: --model pose takes no cue"),
        ("train.py", "--model is needed"),
        ("evaluate.py nowhere", "nowhere: not a run"),
        ("sample.py nowhere --samples 10000000", "argument --samples: must be from 1 to"),
    ],
)
def test_input_error_prints_one_line(script, command, line):
    with pytest.raises(SystemExit, match=f"^error: {line}.*$"):
        script(*command.split())
    assert not list_names(".")


RUN_EACH_BRIEFLY = f"""
import runpy
for name in {MODEL_FILES}:
    runpy.run_module(name, dict(range=lambda *a: range(*a)[:61]), "__main__")  # 60 steps will do
    print("END")
"""


def test_model_files_run_alone_and_reduce_loss():
    for name in MODEL_FILES:
        shutil.copy(ROOT / f"{name}.py", ".")
    command = [sys.executable, "-c", RUN_EACH_BRIEFLY]
    output = subprocess.check_output(command, env=ENVIRONMENT | {"PYTHONPATH": ""}, text=True)
    losses = [re.findall(r"loss +([\d.]+)", text) for text in output.split("END")[:-1]]
    assert [float(values[-1]) < 0.7 * float(values[0]) for values in losses] == [True] * 4


def test_training_survives_closed_stdout(data):
    command = [sys.executable, ROOT / "train.py", *make_flags(data)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=PIPE, stderr=PIPE) as process:
        process.stdout.close()  # as `| head` does
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert list_names("runs/gat-16") == FINISHED_FILES | {"curves.png", "forecast.png"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_interrupt_during_imports_prints_one_word(name):
    for slow in ("torch", "numpy"):
        pressing = f"import signal; signal.raise_signal({signal.SIGINT.value})"
        Path(f"{slow}.py").write_text(pressing, encoding="utf-8")
    command, environment = [sys.executable, ROOT / f"{name}.py"], os.environ | {"PYTHONPATH": "."}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (130, "interrupted")


HANG_IN_THIRD_CHECKPOINT = """
import itertools, os, sys, train
print(*sys.modules, flush=True)
count = itertools.count(1)
os.fsync = lambda _: next(count) == 3 and (print("hanging", flush=True), sys.stdin.read())
train.main()
"""


def test_train_imports_no_reader_and_resumes_exactly_after_kill(data, gat_run):
    command = [sys.executable, "-c", HANG_IN_THIRD_CHECKPOINT, *make_flags(data, steps=21)]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=PIPE, stdout=PIPE) as process:
        imported = set(process.stdout.readline().decode().split())
        assert any(b"hanging" in line for line in process.stdout)
        process.kill()
    assert len(list_names("runs/gat-16")) == 2  # step 10's checkpoint, and the one being written
    directory = train.main(make_flags(data, "--resume", steps=21))
    assert directory == Path("runs/gat-16") and list_names(directory) == FINISHED_FILES
    assert_same_run(directory, gat_run)

    readers = {f"sources.{name}" for name in ("bvh", "amc", "landmarks", "eyenavgs", "walkers")}
    assert not imported & (readers | {"sources.video", "matplotlib"})


RECORD_SECOND_UPDATE = """
import os, sys, torch, train, unittest.mock
from torch.nn.utils import parameters_to_vector
from torch.optim.optimizer import register_optimizer_step_pre_hook
sys.modules["support.plotting"] = unittest.mock.Mock()
own = {}

def before_update(optimiser, *_):
    weights = optimiser.param_groups[0]["params"]
    if own:
        gradients = [own[weight] for weight in weights], [weight.grad for weight in weights]
        torch.save([parameters_to_vector(each) for each in gradients], os.environ["RANK"] + ".pt")
    for weight in weights:
        weight.register_hook(lambda gradient, weight=weight: own.update({weight: gradient.clone()}))

register_optimizer_step_pre_hook(before_update)
train.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs the loopback interface's name")
def test_torchrun_averages_gradients(data):
    Path("watched.py").write_text(RECORD_SECOND_UPDATE, encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"--nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}"
    command = [sys.executable, "-m", "torch.distributed.run", *torchrun.split()]
    command += ["--local_addr", "127.0.0.1", "watched.py"]
    command += make_flags(data, "--optimiser", "adam", steps=2)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(command, env=ENVIRONMENT | loopback, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    assert list_names("runs") == {"gat-16"} and list_names("runs/gat-16") == FINISHED_FILES
    assert result.stdout.count(b"test windows") == 1
    (local_0, used_0), (local_1, used_1) = (
        torch.load(f"{n}.pt", weights_only=True) for n in (0, 1)
    )
    assert (local_0 - local_1).norm() > 0.1 * local_0.norm() and used_0.equal(used_1)
    mean = (local_0 + local_1) / 2  # clipping changes only its length
    torch.testing.assert_close(used_0 / used_0.norm(), mean / mean.norm())


def test_progress_in_pipe_prints_ten_lines(capsys, monkeypatch):
    monkeypatch.setattr("support.cli.time.monotonic", itertools.count().__next__)
    progress = Progress("training", 1000)
    for step in range(1, 1001):
        progress.print_update(step)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 10 and lines[0] == "training 100/1,000  15:00 left"
    assert lines[-1] == "training 1,000/1,000  took 16:40"


@pytest.mark.parametrize("error", [RuntimeError("memory_bank is empty"), FileNotFoundError("x.pt")])
def test_error_in_code_keeps_traceback(error, monkeypatch):
    def raise_error():
        raise error

    monkeypatch.setattr(sys, "stdout", io.StringIO())
    with pytest.raises(type(error)):
        cli.run_command(raise_error)


def test_failed_allocation_prints_one_line(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    with pytest.raises(SystemExit, match="out of memory"):
        cli.run_command(lambda: torch.empty(2**60, dtype=torch.uint8))
