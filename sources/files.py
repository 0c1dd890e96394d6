"""File access: bounded reads of untrusted files, and atomic writes that protect other files."""

import io
import os
import re
import secrets
import shutil
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

MAX_BYTES = 512 * 2**20  # for one file, uncompressed; an hour of 33 landmarks is 43 MB
SIGNATURE_BYTES = 4096  # at each end of a file; an .npz lists its keys at the end
PICTURE_SIGNATURE = b"Drawn by motioncue"
PICTURE_SUFFIXES = (".png", ".gif", ".pdf", ".svg")


class InputError(ValueError):
    """An error that the user can correct. Commands print its one line in place of a traceback."""


class NoRecordingError(InputError):
    """A valid file that holds no usable body. It is skipped in a directory, and refused alone."""


@contextmanager
def convert_errors(message: str, *error_types: type[Exception]) -> Iterator[None]:
    """Raise errors of these types as an InputError: `message`, and the cause in one line."""
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        prefix = "it lacks " if isinstance(error, KeyError) else ""
        raise InputError(f"{message}: {prefix}{cause}") from None


def check_file_size(path: str | Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MB; split the file")


def read_bytes(path: str | Path) -> bytes:
    with convert_errors(f"{path}: cannot be read", OSError):
        size = os.path.getsize(path)
        check_file_size(path, size)
        if not size:  # also a pipe or a device, which could block
            raise InputError(f"{path}: the file is empty")
        return Path(path).read_bytes()


def list_files(root: Path) -> Iterator[Path]:
    """Yield the files below `root`, but no hidden ones. Follow each link to a directory once."""
    visited = set()
    directories = [root]
    for directory in directories:  # breadth-first: the list grows
        target = directory.resolve()
        if target in visited:
            continue
        visited.add(target)
        with convert_errors(f"{directory}: cannot be read", OSError):
            entries = sorted(sorted(directory.iterdir()), key=Path.is_symlink)
        for path in (entry for entry in entries if entry.name[0] != "."):
            if path.is_dir():
                directories.append(path)
            else:
                yield path


def read_text(path: str | Path) -> str:
    return read_bytes(path).decode("utf-8-sig", errors="replace")


@contextmanager
def open_archive(path: str | Path) -> Iterator[zipfile.ZipFile]:
    """Open an .npz file whose uncompressed size is within MAX_BYTES."""
    # zipfile and zlib raise many types for a corrupt file.
    message = f"{path}: unreadable, truncated or not an .npz file"
    with convert_errors(message, Exception), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        check_file_size(path, sum(member.file_size for member in members))
        if any(member.compress_type > zipfile.ZIP_DEFLATED for member in members):
            raise ValueError("unsupported compression")  # bzip2 and LZMA expand without bound
        yield archive


def list_archive_keys(path: str | Path) -> list[str]:
    with open_archive(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def parse_array(file: IO[bytes], source: str) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # the header is a Python literal, so corruption raises many types
        cause = "is truncated, damaged or not a NumPy array"
        if "allow_pickle" in str(error):
            cause = "holds a pickle, which could run code; save plain arrays"
        raise InputError(f"{source} {cause}") from None


def load_array(path: str | Path, key: str | None = None) -> np.ndarray:
    """Load an .npy file, or the array `key` of an .npz file."""
    if key is None:
        return parse_array(io.BytesIO(read_bytes(path)), f"{path}: the file")
    with open_archive(path) as archive:
        return parse_array(archive.open(f"{key}.npy"), f"{path}: {key}")


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` on success."""
    target = Path(os.path.realpath(path))
    parent = target if os.path.isdir(target) else target.parent
    # The suffix is repeated at the end, as NumPy and matplotlib choose the format by it.
    temporary = parent / f".partial-{target.name[:64]}-{secrets.token_hex(4)}{target.suffix}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if temporary.is_file():
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        if parent == target and temporary.is_dir():  # an existing directory is filled, not replaced
            for entry in list(temporary.iterdir()):
                replace_with_retry(entry, target / entry.name)
        else:
            replace_with_retry(temporary, target)
    except OSError as error:  # its message would name the temporary path
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        if os.path.isfile(temporary):
            temporary.unlink()


def replace_with_retry(source: Path, target: Path) -> Path:
    """Retry for a second, as Windows cannot replace a file that another process has open."""
    for _ in range(20):
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(0.05)
    return source.replace(target)


def check_output(
    path: str | Path, signature: bytes, suffixes: tuple[str, ...], inputs: Iterable[str | Path] = ()
) -> None:
    """Refuse a `path` that cannot be written, or whose file is not an earlier output.

    An earlier output matches the regular expression `signature` near its start or its end.
    """
    target = Path(os.path.realpath(path))
    parent = next(parent for parent in target.parents if os.path.lexists(parent))
    if os.path.isdir(target) or Path(path).suffix.lower() not in suffixes:
        raise InputError(f"{path}: must be a file whose name ends in {' or '.join(suffixes)}")
    if not os.path.isdir(parent) or not os.access(parent, os.W_OK):
        raise InputError(f"{path}: cannot be written: {parent} is a file, or is read-only")
    if not os.path.lexists(target):
        return
    ends = b""
    if target.is_file() and os.access(target, os.R_OK):
        if any(os.path.exists(other) and target.samefile(other) for other in inputs):
            raise InputError(f"{path}: is an input of this command; choose another name")
        with target.open("rb") as file:
            ends = file.read(SIGNATURE_BYTES)
            file.seek(max(target.stat().st_size - SIGNATURE_BYTES, len(ends)))
            ends += file.read()
    if not re.search(signature, ends):
        raise InputError(f"{path}: exists, and is not an output of this kind; choose another name")


@contextmanager
def open_output(path: str | Path, signature: bytes, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, if `check_output` allows it."""
    check_output(path, signature, suffixes)
    with write_atomically(path) as temporary:
        yield temporary
        check_output(path, signature, suffixes)  # a file may have appeared in the meantime
