"""The benchmark times what its rows name. How long anything takes is not tested."""

from importlib import import_module
from pathlib import Path

import pytest

from experiments import benchmark
from sources.files import InputError
from support.runs import Run


@pytest.mark.parametrize(("budget", "expected"), [(0, 9), (14, 2)])
def test_measurement_is_the_median_after_a_warm_up(monkeypatch, budget, expected):
    durations = iter([9, 1, 2, 7])
    monkeypatch.setattr(benchmark.timeit, "timeit", lambda *_, **__: next(durations))
    assert benchmark.measure_seconds(print, budget) == expected


def test_table_gives_ratios_to_its_first_row(data, capsys):
    benchmark.main(["affect", "--data", str(data), "--steps", "2", "--device", "cpu"])
    lines = capsys.readouterr().out.strip().splitlines()
    paper, default = (line.split("|")[1:-1] for line in lines[-2:])
    assert (paper[0].strip(), default[0].strip()) == ("paper recipe", "default recipe")
    assert float(default[2]) == pytest.approx(float(paper[1]) / float(default[1]), rel=0.05)


def test_forecasts_are_those_that_the_rows_name(data, monkeypatch, capsys):
    calls = []

    def record_forecast(run, past, cue, samples, seed, known):
        known_count = 0 if known is None else int(known.isfinite().all(dim=(0, 2, 3)).sum())
        calls.append((run.settings.model, samples, run.settings.starts, known_count))

    monkeypatch.setattr(Run, "forecast", record_forecast)
    for name in ("paper recipe, float32", "paper recipe, bfloat16"):  # too large for a test
        monkeypatch.delitem(benchmark.RECIPES, name)
        monkeypatch.delitem(benchmark.FORECASTS, name)
    benchmark.main(["update", "sampling", "--data", str(data), "--seconds", "0"])
    cases = [(50, 0, 0), (50, 50, 0), (50, 0, 5), (10_000, 0, 0)]
    assert calls == [*(("gazemodiff", *case) for case in cases), ("mlp", 50, 0, 0)]
    assert "one update of gazemodiff" in capsys.readouterr().out


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_bfloat16_is_timed_only_where_it_is_not_emulated(monkeypatch, capsys, has_bfloat16):
    monkeypatch.setattr(benchmark.devices, "HAS_BFLOAT16", has_bfloat16)
    monkeypatch.setitem(benchmark.PARTS, "update", ("", lambda *_, **__: 1, benchmark.RECIPES))
    benchmark.main(["update", "--device", "cpu"])
    assert ("paper recipe, bfloat16" in capsys.readouterr().out) == has_bfloat16


def test_each_script_accepts_its_command_line(monkeypatch):
    parsed = {}

    def parse_command(script, *words):
        parsed[script] = import_module(Path(script).stem).make_parser().parse_args(words)
        return {"alone": 1}

    monkeypatch.setattr(benchmark, "time_script", parse_command)
    benchmark.main(["commands", "--models", "pose", "--steps", "3"])
    training = parsed["train.py"]
    assert (training.model, training.steps) == ("pose", 3)
    assert parsed["evaluate.py"].runs == [parsed["sample.py"].run] == [str(training.out)]
    assert parsed["datasets.py"].path == "simulated-talkers"


def test_unknown_part_is_refused():
    with pytest.raises(InputError, match="invalid choice"):
        benchmark.main(["updates"])
