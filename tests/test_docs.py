"""The docs' commands parse, their flags and links exist, and the exercises work as printed."""

import importlib
import inspect
import json
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import pytest

import gated_affect
import sample
import train
from beyond import MODELS
from sources.loading import write_clips
from sources.talkers import simulate_talkers
from sources.walkers import simulate_walkers
from support.cli import Parser, get_explicit_flags
from support.runs import load

ROOT = Path(train.__file__).parent
PAGES = {
    path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
MODULES = ["train", "sample", "evaluate", "datasets", "sources.video"]
MODULES += [f"experiments.{name}" for name in ("tables", "figures", "benchmark", "user_study")]
COMMAND = re.compile(r"(?:python(?: -m)?|motioncue|torchrun \S+ \d+) ([\w.]+?)(?:\.py)? ([^`#\n]*)")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


@cache
def get_parser(module):
    """Run the command as far as its call of parse_args."""
    module, parsers = importlib.import_module(module), []
    if hasattr(module, "make_parser"):
        return module.make_parser()

    def capture_parser(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with patch.object(Parser, "parse_args", capture_parser), suppress(SystemExit):
        module.main([])
    return parsers[0]


def test_doc_commands_parse():
    found = [match.groups() for text in PAGES.values() for match in COMMAND.finditer(text)]
    commands = [
        (module, shlex.split(words))
        for module, words in found
        if module in MODULES and "--help" not in words
    ]
    assert {module for module, _ in commands} == set(MODULES)
    for module, words in commands:
        flags = get_parser(module).parse_args(words)
        if module == "train" and not (flags.resume or flags.init):  # those read a stored run
            train.resolve_settings(get_explicit_flags(flags, train.Settings))


@each_page
def test_doc_flags_exist(page):
    helps = [get_parser(module).format_help() for module in MODULES]
    (subcommands,) = get_parser("experiments.user_study")._subparsers._group_actions
    helps += [parser.format_help() for parser in subcommands.choices.values()]
    assert set(re.findall(r"`(--[\w-]+)", PAGES[page])) <= set(
        re.findall(r"--[\w-]+", " ".join(helps))
    )


@each_page
def test_doc_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_equation_table_names_right_functions():
    rows = re.findall(
        r"^\| (Eq\. \d+|Alg\. \d) .*\| `(\w+\.py)`: `([\w.]+)`",
        PAGES[ROOT / "docs/papers.md"],
        re.M,
    )
    assert len(rows) == 17
    for equation, file, name in rows:
        function = attrgetter(name)(importlib.import_module(file.removesuffix(".py")))
        assert equation in inspect.getsource(function)


def find_code_block(start):
    """The one block of code in the exercises that begins so."""
    (code,) = re.findall(
        f"```python\n({start}.*?)```", PAGES[ROOT / "docs/exercises.md"], re.DOTALL
    )
    return code


@pytest.mark.parametrize(
    "piece, check",
    [("dct_matrix", "dct"), ("gated_mix", "gate"), ("ddim_step", "step"), ("guided", "guidance")],
)
def test_exercise_check_accepts_solution_and_rejects_near_miss(piece, check):
    names = {}  # a student may have filled the file in, so its own functions are not judged
    exec((ROOT / "docs/exercises.py").read_text(encoding="utf-8"), names)
    exec(find_code_block(f"def {piece}"), names)
    names[f"test_{check}"]()
    solution = names[piece]
    names[piece] = lambda *arguments: 1.01 * solution(*arguments)
    with pytest.raises(AssertionError):
        names[f"test_{check}"]()


def test_exercises_add_model_and_flag(tmp_path, monkeypatch, capsys):
    exec(find_code_block("class Mixer"), names := dict(vars(gated_affect)))
    monkeypatch.setitem(MODELS, "mixer", names["Mixer"])
    exec(
        f"class Settings(Settings):\n    {find_code_block('layers: ')}", names := dict(vars(train))
    )
    monkeypatch.setattr(train, "Settings", dataclass(frozen=True)(names["Settings"]))
    monkeypatch.chdir(tmp_path)
    write_clips(simulate_talkers(subjects=3, seconds=4), tmp_path / "clips")
    run = load(train.main(shlex.split("--model mixer --layers 1 --data clips --steps 2")))
    assert "mixer (affect)" in capsys.readouterr().out
    assert len(run.model.network.encoder.layers) == 1


def test_models_page_runs_as_written(tmp_path, monkeypatch, capsys):
    page = PAGES[ROOT / "docs/models.md"]
    model, subclass, comparison = re.findall("```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    for name in ("gru", "absolute"):
        monkeypatch.setitem(MODELS, name, None)  # so that they are removed afterwards
    for family in train.RECIPES.values():
        monkeypatch.setitem(
            family, "default", family["default"] | {"steps": 2, "val_windows": 2, "test_windows": 2}
        )
    exec(model, namespace := {"__name__": "__main__", "sample": sample})
    assert "runs/gru (shuffled affect)" in capsys.readouterr().out
    clips = simulate_walkers(subjects=3, seconds=4)
    write_clips([replace(c, extras={"cup_point": c.pose[:, 3] + 1}) for c in clips], "clips")
    exec(subclass, namespace)
    train.main(["--model", "absolute", "--data", "clips"])
    assert "the loss is AbsoluteError.loss" in capsys.readouterr().out
    exec(comparison, namespace)
    assert len(Path("comparison.csv").read_bytes().splitlines()) == 6
    assert Path("forecast.pdf").read_bytes().startswith(b"%PDF")


def test_notebook_has_outputs_under_size_limit():
    cells = json.loads((ROOT / "docs/lab.ipynb").read_bytes())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert code
    assert all(cell["execution_count"] for cell in code)
    assert sum(bool(cell["outputs"]) for cell in code) > len(code) / 2
    assert (ROOT / "docs/lab.ipynb").stat().st_size < 1.5e6
