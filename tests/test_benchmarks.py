"""Human3.6M and HumanEva-I, from generated files in VideoPose3D's form."""

import pickle
import zipfile
from collections import Counter

import numpy as np
import pytest

from sources.benchmarks import read_benchmark
from sources.clip import ReadOptions
from sources.files import InputError
from sources.skeleton import get_mirror_order


def make_groups(groups, takes, joints, dtype="f4"):
    rng = np.random.default_rng(0)
    return {g: {t: rng.normal(size=(9, joints, 3)).astype(dtype) for t in takes} for g in groups}


def make_h36m(joints=32, dtype="f4"):
    return make_groups(
        [f"S{n}" for n in (1, 5, 6, 7, 8, 9, 11)], ["Eating", "Photo 1"], joints, dtype
    )


def read_pickled(path, content):
    with zipfile.ZipFile(path, "w") as archive, archive.open("positions_3d.npy", "w") as npy:
        header = {"descr": "|O", "fortran_order": False, "shape": ()}
        np.lib.format.write_array_header_1_0(npy, header)
        npy.write(content)
    return read_benchmark(path, ReadOptions())


@pytest.mark.parametrize(("version", "dtype"), [(2, "f4"), (3, "f8"), (4, ">f4")])
def test_h36m_follows_the_published_protocol_whichever_numpy_wrote_it(tmp_path, version, dtype):
    groups = make_h36m(dtype=dtype)
    clips = read_pickled(tmp_path / "any.npz", pickle.dumps(np.array(groups), version))
    assert len(clips) == 14
    assert {clip.subject for clip in clips if clip.split == "test"} == {"S9", "S11"}
    for clip in clips:
        removed = [4, 5, 9, 10, 11, 16, 20, 21, 22, 23, 24, 28, 29, 30, 31]
        take = np.delete(groups[clip.subject][clip.name], removed, axis=1)
        assert (clip.protocol, clip.fps) == ("h36m", 50)
        assert np.array_equal(clip.pose, (take - take[:, :1]).astype("f4"))
    assert get_mirror_order(clip.joints) == [
        0,
        4,
        5,
        6,
        1,
        2,
        3,
        7,
        8,
        9,
        10,
        14,
        15,
        16,
        11,
        12,
        13,
    ]


def test_humaneva_is_known_by_its_content_and_loses_three_takes(tmp_path):
    names = [f"{group}/S{n}" for group in ("Train", "Validate", "Unlabeled") for n in (1, 2, 3, 4)]
    groups = make_groups(names, [f"Walking 1 chunk{n}" for n in (0, 2, 4)], 15)
    np.savez_compressed(tmp_path / "data_3d_h36m.npz", positions_3d=groups)
    clips = read_benchmark(tmp_path / "data_3d_h36m.npz", ReadOptions())
    assert Counter(clip.split for clip in clips) == {"train": 7, "test": 8}
    third = [(clip.split, clip.name[-1]) for clip in clips if clip.subject == "S3"]
    assert third == [("train", "4"), ("test", "0"), ("test", "2")]
    for clip in clips:
        group = "Train" if clip.split == "train" else "Validate"
        take = groups[f"{group}/{clip.subject}"][clip.name]
        assert (clip.protocol, clip.fps) == ("humaneva", 60)
        assert np.array_equal(clip.pose, take - take[:, :1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps(np.array(make_h36m() | {"S9": {}}), 3), "lacks S9"),
        (pickle.dumps(np.array(make_h36m(joints=17)), 3), r"not \(32, 3\)"),
        (pickle.dumps(np.array(make_h36m()), 3)[:5000], "not Human3.6M's"),
        (pickle.dumps(Counter("no array"), 3), "only arrays are admitted"),
        (b"N" + pickle.LONG_BINPUT + (10**6).to_bytes(4, "little") + b".", "claims more objects"),
    ],
    ids=["subject", "joints", "cut", "code", "memory"],
)
def test_other_pickles_are_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"a.npz: .*{cause}"):
        read_pickled(tmp_path / "a.npz", content)
