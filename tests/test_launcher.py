"""The installed copy, laid out as in the wheel. .ci/run builds the wheel itself, which is slow."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT


@pytest.fixture(scope="module")
def run_python(tmp_path_factory):
    """Run a script beside an installed copy, and beside other packages with two of our names."""
    site_packages = tmp_path_factory.mktemp("site-packages")
    package = site_packages / "motioncue"
    for name in ("beyond", "experiments", "sources", "support"):
        shutil.copytree(ROOT / name, package / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, package)
    (package / "support/launcher.py").rename(package / "__init__.py")
    for name in ("datasets", "evaluate"):
        (site_packages / f"{name}.py").write_text("is_third_party = True", encoding="utf-8")

    def run_script(script, *arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments],
            cwd=tmp_path_factory.mktemp("working-directory"),
            env=os.environ | {"PYTHONPATH": str(site_packages), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            encoding="utf-8",
        )

    return run_script


MAIN = "from motioncue import main; main()"


def test_other_packages_are_not_shadowed_before_import(run_python):
    result = run_python("import datasets, evaluate; print(datasets.is_third_party)")
    assert result.stdout == "True\n"


def test_package_modules_are_the_flat_modules(run_python):
    script = """
import sys
import motioncue
assert "torch" not in sys.modules and not hasattr(motioncue, "missing")
evaluate_attribute = motioncue.evaluate
import motioncue.train
from motioncue import load
from motioncue.sources.clip import Clip
from motioncue.train import MODELS
import evaluate, sample, sources.clip, train
assert motioncue.train is train and MODELS is train.MODELS and train.__spec__.name == "train"
assert load is sample.load and Clip is sources.clip.Clip and evaluate_attribute is evaluate
assert not hasattr(evaluate, "is_third_party")
"""
    result = run_python(script)
    assert result.returncode == 0, result.stderr


def test_command_runs_our_script_with_its_arguments(run_python):
    result = run_python(MAIN, "evaluate", "no such run")
    assert result.returncode == 1 and result.stderr.startswith("error: no such run")


def test_video_command_needs_no_torch_and_knows_it_is_installed(run_python):
    script = (
        "import atexit, os, sys; sys.modules['torch'] = None;"
        f"atexit.register(lambda: print(os.environ['MOTIONCUE_INSTALLED'])); {MAIN}"
    )
    result = run_python(script, "video", "--help")
    assert result.returncode == 0 and "--affect-model" in result.stdout
    assert result.stdout.splitlines()[-1] == "1"


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [([], 1), (["dct"], 1), (["experiments.none"], 1), (["--model", "gat"], 1), (["--help"], 0)],
)
def test_other_arguments_list_the_commands(run_python, arguments, exit_code):
    result = run_python(MAIN, *arguments)
    assert result.returncode == exit_code and "train,sample,evaluate,datasets" in result.stdout
