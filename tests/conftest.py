"""Fixtures that the tests of runs share."""

import pytest


@pytest.fixture
def in_empty_directory(tmp_path, monkeypatch):
    from helpers import skip_pictures

    monkeypatch.chdir(tmp_path)
    with skip_pictures():
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from helpers import write_subjects

    return write_subjects(tmp_path_factory.mktemp("données à moi"))


@pytest.fixture(scope="session")
def walkers(tmp_path_factory):
    from sources.loading import write_clips
    from sources.walkers import simulate_walkers

    directory = tmp_path_factory.mktemp("walkers") / "clips"
    write_clips(simulate_walkers(subjects=7, seconds=12), directory)
    return directory


@pytest.fixture(scope="session")
def gat_run(data, tmp_path_factory):
    """The directory of a finished, uninterrupted run."""
    from helpers import make_flags, skip_pictures, train

    with skip_pictures():
        return train.main(make_flags(data, "--out", tmp_path_factory.mktemp("gat"), steps=21))


@pytest.fixture(scope="session")
def gaze_run(walkers):
    """The directory of a diffusion model that has learned a little."""
    from helpers import make_flags, skip_pictures, train

    extra = "--batch", 16, "--val-windows", 8, "--test-windows", 24, "--out", walkers.parent / "run"
    with skip_pictures():
        return train.main(make_flags(walkers, *extra, model="gazemodiff", steps=60))
