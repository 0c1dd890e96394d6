"""Bounded reads, atomic writes, and the rule for replacing a file."""

import io
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from motions import make_linear_clip, read_clip

from sources import files
from sources.files import InputError, check_output, open_output, write_atomically

REPORT = b"^# Report", (".md",)


def test_declared_sizes_are_limited(tmp_path, monkeypatch):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3, 3)}
    )
    with zipfile.ZipFile(tmp_path / "short.npz", "w") as archive:
        archive.writestr("pose.npy", header.getvalue() + bytes(72))
    with pytest.raises(InputError, match="pose is truncated, damaged"):
        read_clip(tmp_path / "short.npz")
    monkeypatch.setattr(files, "MAX_BYTES", 10_000)
    np.savez_compressed(tmp_path / "packed.npz", pose=np.zeros((1000, 3, 3)), fps=30)
    np.save(tmp_path / "large.npy", np.zeros(2000))
    for read, name in (read_clip, "packed.npz"), (files.load_array, "large.npy"):
        with pytest.raises(InputError, match="larger than the limit"):
            read(tmp_path / name)


def test_corrupt_archive_is_refused_or_read_unchanged(tmp_path):
    rng, clip = np.random.default_rng(0), make_linear_clip(4)
    np.savez_compressed(tmp_path / "valid.npz", pose=clip.pose, fps=30)
    original = (tmp_path / "valid.npz").read_bytes()
    for trial in range(150):
        content, path = bytearray(original), tmp_path / f"{trial}.npz"
        content[rng.integers(len(original))] = rng.integers(256)
        path.write_bytes(content if trial % 5 else original[: trial * 2])
        try:
            assert np.array_equal(read_clip(path).pose, clip.pose)
        except InputError as error:
            assert str(error).startswith(str(path))


@pytest.mark.parametrize("read", [files.read_text, files.load_array, read_clip])
def test_os_errors_become_input_errors(tmp_path, read):
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(InputError, match=re.escape(str(path))):
            read(path)


def test_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary:
        assert temporary.name.startswith(".partial-a.txt-")
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    for invalid in (tmp_path, path / "b.txt"):
        message = re.escape(f"{invalid}: ")
        with pytest.raises(InputError, match=message), write_atomically(invalid) as temporary:
            temporary.write_bytes(b"new")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_written_directory_has_default_permissions(tmp_path):
    (tmp_path / "expected").mkdir()
    with write_atomically(tmp_path / "actual") as temporary:
        temporary.mkdir()
    assert os.stat(tmp_path / "actual").st_mode == os.stat(tmp_path / "expected").st_mode


@pytest.mark.parametrize("failure_count", [3, 100])
def test_locked_target_is_retried_then_refused(tmp_path, monkeypatch, failure_count):
    attempts, replace = [], Path.replace

    def replace_when_unlocked(source, target):
        attempts.append(target)
        if len(attempts) <= failure_count:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_when_unlocked)
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    try:
        with write_atomically(tmp_path / "a") as temporary:
            temporary.write_bytes(b"new")
    except InputError as error:
        assert "Access is denied" in str(error)
    assert [path.name for path in tmp_path.iterdir()] == ["a"] * (failure_count == 3)


def test_only_a_file_with_the_signature_is_replaced(tmp_path):
    (notes := tmp_path / "notes.md").write_bytes(b"Mine\n# Report")
    (link := tmp_path / "link.md").symlink_to(notes)
    for path in (notes, link):
        with pytest.raises(InputError, match=f"{path.name}: exists"):
            check_output(path, *REPORT)
    notes.write_bytes(b"# Report")
    with open_output(link, *REPORT) as temporary:
        temporary.write_bytes(b"# Report 2")
    assert notes.read_bytes() == b"# Report 2" and link.is_symlink()
    with pytest.raises(InputError, match="is an input"):
        check_output(link, *REPORT, inputs=[notes, "simulated-walkers"])


def test_signature_is_found_at_the_end_of_an_archive(tmp_path):
    np.savez(tmp_path / "a.npz", past=np.zeros(5000), futures=np.zeros(5000))
    check_output(tmp_path / "a.npz", rb"futures\.npy", (".npz",))
    with pytest.raises(InputError, match="exists"):
        check_output(tmp_path / "a.npz", rb"truth\.npy", (".npz",))


def test_unwritable_path_is_refused_without_side_effects(tmp_path):
    (tmp_path / "directory.md").mkdir()
    (tmp_path / "file").touch()
    for name in ("directory.md", "a.png", "file/a/b.md"):
        with pytest.raises(InputError, match="a file"):
            check_output(tmp_path / name, *REPORT)
    check_output(tmp_path / "new/directory/a.MD", *REPORT)
    assert not (tmp_path / "new").exists()


def test_file_created_during_the_write_is_kept(tmp_path):
    with pytest.raises(InputError), open_output(path := tmp_path / "a.md", *REPORT) as temporary:
        temporary.write_bytes(b"new")
        path.write_bytes(b"mine")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"mine"
