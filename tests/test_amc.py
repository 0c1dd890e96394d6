"""CMU's ASF/AMC, from a generated skeleton whose poses can be worked out by hand."""

import numpy as np
import pytest

from sources.amc import JOINTS, PARENTS, read_amc
from sources.clip import ReadOptions
from sources.files import InputError

BONES = list(JOINTS)
UNIT = 0.0254 / 0.45
ASF = "\n".join(  # every bone is 2 units long and points up; the head's own x axis is the file's y
    [
        "# generated\n:units\n length 0.45\n angle deg\n:root\n order TX TY TZ RX RY RZ",
        " axis XYZ\n position 0 0 0\n orientation 0 0 0\n:bonedata",
        *(
            f"begin\n name {name}\n direction 0 1 0\n length 2\n"
            f" axis 0 0 {90 * (name == 'head')} XYZ\n"
            + {"lfemur": " dof rx ry rz\n", "head": " dof rx\n"}.get(name, "")
            + "end"
            for name in BONES[1:]
        ),
        ":hierarchy\nbegin",
        *(
            " ".join([BONES[joint], *(n for n, p in zip(BONES, PARENTS) if p == joint)])
            for joint in sorted(set(PARENTS[1:]))
        ),
        "end\n",
    ]
)
AMC = """#!OML:ASF C:\\someone.ASF
:FULLY-SPECIFIED
:DEGREES
1
root 1 2 3 0 0 0
head 0
lfemur 0 0 0
2
root 0 0 0 0 0 0
head 90
lfemur 90 90 0
3
root 0 0 0 90 0 0
head 0
lfemur 0 0 90
"""


def load_motion(directory, asf=ASF, amc=AMC, name="07_01", **flags):
    if asf:
        (directory / f"{name.split('_')[0]}.asf").write_text(asf)
    (directory / f"{name}.amc").write_text(amc)
    (clip,) = read_amc(directory / f"{name}.amc", ReadOptions(**flags))
    return clip


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_poses_are_in_metres_with_z_up(tmp_path, line_end):
    clip = load_motion(tmp_path, ASF.replace("\n", line_end), AMC.replace("\n", line_end))
    assert (clip.subject, clip.name, clip.fps) == ("07", "07_01", 120)
    knee = clip.pose[:, clip.joints.index("left_knee")] / UNIT
    assert np.allclose(knee, [(1, -3, 6), (2, 0, 2), (-2, -2, 0)], atol=1e-5)
    assert np.allclose(clip.head, [(0, -1, 0), (1, 0, 0), (0, 0, -1)], atol=1e-6)


def test_rate_comes_from_the_flag_or_from_cmus_index(tmp_path):
    rates = {"60_01": 60, "84_08": 60, "84_09": 120, "136_19": 60, "136_20": 120, "133_01": 120}
    assert {name: load_motion(tmp_path, name=name).fps for name in rates} == rates
    assert load_motion(tmp_path, name="60_01", fps=120).fps == 120
    assert load_motion(tmp_path, name="ana_walk", fps=100).fps == 100
    with pytest.raises(InputError, match="--fps"):
        load_motion(tmp_path, name="ana_walk")


def test_summary_warns_that_subject_numbers_may_share_a_person(tmp_path):
    assert "several subject numbers" in load_motion(tmp_path).notes[0]


def test_comments_may_end_any_line(tmp_path):
    asf, amc = (text.replace("\n", " # note: 1\n") for text in (ASF, AMC))
    assert np.array_equal(load_motion(tmp_path, asf, amc).pose, load_motion(tmp_path).pose)


def test_root_position_and_orientation_move_the_motion_rigidly(tmp_path):
    asf = ASF.replace("position 0 0 0", "position 5 1 0")
    clip = load_motion(tmp_path, asf.replace("orientation 0 0 0", "orientation 0 90 0"))
    expected, rotation = load_motion(tmp_path), np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])
    assert np.allclose(
        clip.pose, expected.pose @ rotation + np.multiply(UNIT, (5, 0, 1)), atol=1e-6
    )
    assert np.allclose(clip.head, expected.head @ rotation, atol=1e-6)


@pytest.mark.parametrize(
    ("asf", "amc", "message"),
    [
        (None, AMC, "07_01.amc: its skeleton, 07.asf"),
        (ASF.replace("lfemur", "thigh"), AMC, "07.asf: .*lfemur"),
        (ASF.replace("angle deg", "angle rad"), AMC, "07.asf: .*degrees"),
        (ASF.replace("dof rx\n", "dof rx rz\n"), AMC, "07_01.amc: .*whole frames"),
        (ASF, AMC.replace("head", "tail"), "07_01.amc: .*'tail' is no bone"),
        (ASF, AMC.replace("\n3\n", "\n9\n"), "07_01.amc: .*frame numbers"),
        (ASF, AMC.replace("head 90", "head 9x"), "07_01.amc: .*9x"),
        (ASF, AMC.replace("head 90", "head inf"), "07_01.amc: .*infs"),
    ],
    ids=["alone", "bones", "radians", "channels", "names", "skips", "text", "infinite"],
)
def test_damaged_or_mismatched_files_are_named(tmp_path, asf, amc, message):
    with pytest.raises(InputError, match=message):
        load_motion(tmp_path, asf, amc)


def test_cut_file_is_refused_unless_it_ends_with_a_frame(tmp_path):
    for end in set(range(1, len(AMC), 3)) - {AMC.index(f"\n{frame}\n") + 1 for frame in (2, 3)}:
        with pytest.raises(InputError, match=r"07_01\.amc: truncated"):
            load_motion(tmp_path, amc=AMC[:end])
    for end in range(1, len(ASF) - len("\nend\n"), 41):
        with pytest.raises(InputError, match=r"07\.asf: truncated"):
            load_motion(tmp_path, asf=ASF[:end])
