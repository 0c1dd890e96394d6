"""A run's directory and its checkpoint. docs/runs.md describes both."""

import io
import itertools
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import torch

from sources.files import (
    PICTURE_SIGNATURE,
    PICTURE_SUFFIXES,
    InputError,
    check_output,
    write_atomically,
)
from support import devices

FORMAT = 3
CHECKPOINT, METRICS = "checkpoint.pt", "metrics.json"
METRICS_SIGNATURE = b'"repeat_last"'
# The files that a training writes, each with the bytes by which it is known to be ours.
RUN_FILES = {CHECKPOINT: b"motioncue", METRICS: METRICS_SIGNATURE}
RUN_FILES |= dict.fromkeys(["curves.png", "forecast.png"], PICTURE_SIGNATURE)
REQUIRED_KEYS = {"settings", "body", "config", "split", "weights", "history", "state"}

type Checkpoint = dict[str, Any]


def encode_settings(settings: dict[str, Any]) -> Checkpoint:
    """A checkpoint loads only plain values, and a user's flag may hold a Path or a NumPy number."""
    plain = dict(settings)
    paths = []
    for key, value in settings.items():
        if isinstance(value, Path):
            plain[key] = str(value)
            paths.append(key)
        elif isinstance(value, np.generic):
            plain[key] = value.item()
        else:
            items = value if type(value) in (tuple, list) else [value]
            if not {*map(type, items)} <= {bool, int, float, str, NoneType}:
                raise InputError(f"the setting {key} must be a number, text or a Path")
    return {"settings": plain, "path_settings": paths}


def save_checkpoint(run_directory: Path, checkpoint: Checkpoint) -> None:
    content = io.BytesIO()  # on a file, torch.save turns a full disk into an obscure RuntimeError
    torch.save({"project": "motioncue", **checkpoint, "format": FORMAT}, content)
    with write_atomically(run_directory / CHECKPOINT) as temporary:
        temporary.write_bytes(content.getbuffer())
        if (run_directory / METRICS).exists():  # these describe the run that is being replaced
            for name in ("curves.png", "forecast.png", "forecast.gif"):
                with suppress(InputError):  # a picture that is not ours stays
                    check_output(run_directory / name, PICTURE_SIGNATURE, PICTURE_SUFFIXES)
                    (run_directory / name).unlink(missing_ok=True)
            (run_directory / METRICS).unlink()


def get_run_directory(run: str | Path) -> Path:
    """Users name a run by its directory or by the checkpoint in it."""
    return Path(run).parent if Path(run).is_file() else Path(run)


def load_checkpoint(run: str | Path) -> Checkpoint:
    path = Path(run) if os.path.isfile(run) else Path(run, CHECKPOINT)
    if not os.path.isfile(path):
        raise InputError(f"{run}: not a run: there is no {CHECKPOINT} in it; train.py makes one")
    try:
        # Read it at once, as on Windows an open file cannot be replaced.
        content = io.BytesIO(path.read_bytes())
        with zipfile.ZipFile(content) as archive:  # torch.load checks neither sizes nor checksums
            declared_size = sum(member.file_size for member in archive.infolist())
            if declared_size > content.getbuffer().nbytes or archive.testzip():
                raise ValueError
        content.seek(0)
        checkpoint = torch.load(content, map_location="cpu", weights_only=True)
    except Exception:  # a damaged file can raise almost anything
        raise InputError(f"{path}: unreadable, damaged, or not a motioncue checkpoint") from None
    if not isinstance(checkpoint, dict) or checkpoint.get("project") != "motioncue":
        raise InputError(f"{path}: not a motioncue checkpoint")
    version = checkpoint.get("format")
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path}: has format {version!r}, but this motioncue reads 1 to {FORMAT}")
    if missing := REQUIRED_KEYS - checkpoint.keys():
        raise InputError(f"{path}: damaged: it lacks {', '.join(sorted(missing))}")
    if version != FORMAT:
        from support.migration import migrate_checkpoint

        return migrate_checkpoint(checkpoint)
    for key in checkpoint["path_settings"]:
        checkpoint["settings"][key] = Path(checkpoint["settings"][key])
    return checkpoint


def load_weights(model: torch.nn.Module, weights: dict[str, torch.Tensor], run: str | Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:  # torch lists the missing, unexpected and misshapen weights
        detail = str(error).splitlines()[1].strip()[:300]
        raise InputError(f"{run}: its weights do not fit the model's code ({detail})") from None


# Directories --------------------------------------------------------------------------------------


def holds_run(directory: Path) -> bool:
    return (directory / CHECKPOINT).exists() or (directory / METRICS).exists()


def is_finished(directory: Path) -> bool:
    path = directory / METRICS
    return path.exists() and b'"unfinished"' not in path.read_bytes()


def check_run_directory(directory: Path, may_hold_run: bool) -> None:
    """Refuse a directory in which a training would replace anything that it was not asked to."""
    if os.path.exists(directory) and not directory.is_dir():
        raise InputError(f"--out {directory}: is a file, not a directory")
    if holds_run(directory) and not may_hold_run:
        raise InputError(f"{directory}: already holds a run; pass --resume, --overwrite or --out")
    for name, signature in RUN_FILES.items():
        check_output(directory / name, signature, (Path(name).suffix,))


def check_command_output(
    path: Path, signature: bytes, suffixes: tuple[str, ...], inputs: Iterable[str | None] = ()
) -> None:
    """A run's own files and a command's inputs are never outputs."""
    target = Path(os.path.realpath(path))
    if target.name.lower() in RUN_FILES and target.with_name(CHECKPOINT).exists():
        raise InputError(f"{path}: is one of a run's own files; choose another name")
    check_output(path, signature, suffixes, filter(None, inputs))


def find_run(
    model: str, matches: Callable[[Checkpoint], bool], unfinished_only: bool
) -> Path | None:
    """Return the newest run under runs/ whose checkpoint matches."""
    paths = sorted(Path("runs").glob(f"*/{CHECKPOINT}"), key=os.path.getmtime, reverse=True)
    for directory in (path.parent for path in paths):
        has_default_name = re.fullmatch(rf"{re.escape(model)}(-\d+)+", directory.name)
        # --overwrite never replaces a run that its user named with --out.
        if is_finished(directory) if unfinished_only else not has_default_name:
            continue
        try:
            if matches(load_checkpoint(directory)):
                return directory
        except InputError:
            if has_default_name and unfinished_only:  # this damaged run may be the one
                raise
    return None


def create_free_directory(base: Path) -> Path:
    """Create the first free one of runs/gat-30, runs/gat-30-2, ..., even if others start too."""
    check_run_directory(base.parent / "new", may_hold_run=True)  # runs/ must be writable
    base.parent.mkdir(exist_ok=True)
    for count in itertools.count(1):
        directory = base.with_name(f"{base.name}-{count}") if count > 1 else base
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """One training to a directory. The system releases the lock however the process ends."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        if sys.platform == "win32":
            handle = os.open(directory / ".lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        else:
            import fcntl

            handle = os.open(directory, os.O_RDONLY)
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, FileExistsError:
        raise InputError(f"{directory}: another training is running there; change --out") from None
    try:
        for name in RUN_FILES:  # the temporary files of a training that was killed while it wrote
            for leftover in directory.glob(f".partial-{name}-*"):
                leftover.unlink()
        yield
    finally:
        os.close(handle)


@contextmanager
def acquire_run_directory(
    out: Path | None, default_name: str, may_hold_run: bool
) -> Iterator[Path]:
    """Yield the run's directory, which no other training can use in the meantime."""
    directory = devices.broadcast_result(
        lambda: out or create_free_directory(Path("runs", default_name))
    )
    if devices.get_rank() != 0:
        yield directory
        return
    with lock_directory(directory):
        check_run_directory(directory, may_hold_run)  # another training may have ended there by now
        try:
            yield directory
        finally:
            if not out and not any(directory.iterdir()):
                directory.rmdir()  # or a refused run would push the next one to gat-30-2
