"""The VR objects reader, on generated sessions of a person who walks along Unity's z axis."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sources.clip import ReadOptions
from sources.files import InputError
from sources.vr_objects import find_sessions, read_vr_objects

TIMES = 10 + np.arange(540) / 90 - 0.001  # the response lasts from 12.01 to 14 s
GAZE = np.tile([0.6, 0, 0.8, 3, 3], (len(TIMES), 1))  # to the head's right; both pupils


def write_session(root, task="office_cube", person=6, eyes=(GAZE,), angles=(0, 90, 0), times=TIMES):
    session = root / "data" / task / str(person) / "S001"
    (session / "trackers").mkdir(parents=True)
    trials = "".join(f"14,{number},10,12.01\n" for number in range(1, len(eyes) + 1))
    header = "t_response_end,trial_num,start_time,t_response_start\n"
    (session / "trial_results.csv").write_text(header + trials)
    names = [f"{part}_{axis}" for part in ("head_pos", "head_rot", "right_pos") for axis in "xyz"]
    motion = [[time, 1, 1.6, time, *angles, 1.3, 1, time] for time in times]
    for number, gaze in enumerate(eyes, 1):
        logs = {
            "VR_move": (motion, ",".join(names)),
            "Eye_gaze": (np.c_[times, gaze], "dir_x,dir_y,dir_z,pupil_l,pupil_r"),
        }
        for log, (rows, header) in logs.items():
            path = session / "trackers" / f"{log}_T{number:03}.csv"
            np.savetxt(path, rows, "%.6f", ",", header=f"time,{header}", comments="")
    return session


def read_trials(root):
    assert find_sessions(root)
    return read_vr_objects(root, ReadOptions())


def test_response_is_cut_at_30_fps_with_z_up(tmp_path):
    write_session(tmp_path)
    (clip,) = read_trials(tmp_path)
    assert (clip.label, clip.fps, clip.joints) == ("p06/office_cube_01", 30, ("head", "right_hand"))
    seconds = np.arange(346, 450) / 30 - 0.001  # the last sample before each frame
    assert_allclose(clip.pose[:104, :, 1], np.c_[seconds, seconds], atol=1e-5)
    assert_allclose(clip.pose[0][:, [0, 2]], [[1, 1.6], [1.3, 1]])
    assert len(clip) in (104, 105)


@pytest.mark.parametrize(
    ("angles", "head", "gaze"),
    [
        ((0, 0, 0), (0, 1, 0), (0.6, 0.8, 0)),  # facing +y with z up, the right is +x
        ((0, 90, 0), (1, 0, 0), (0.8, -0.6, 0)),
        ((90, 90, 0), (0, 0, -1), (0, -0.6, -0.8)),
        ((90, 0, 90), (0, 0, -1), (0, 0.6, -0.8)),
    ],
)
def test_euler_angles_apply_in_the_order_z_x_y(tmp_path, angles, head, gaze):
    write_session(tmp_path, angles=angles)
    (clip,) = read_trials(tmp_path)
    assert_allclose([clip.head[0], clip.gaze[0]], [head, gaze], atol=1e-6)


def test_clone_means_placing_and_task_directory_means_that_task(tmp_path):
    for task in ("office_cube", "office_object", "office_laser"):
        write_session(tmp_path, task)
    for root in (tmp_path, tmp_path / "data"):
        assert [clip.name for clip in read_trials(root)] == ["office_cube_01", "office_object_01"]
    (clip,) = read_trials(tmp_path / "data" / "office_laser")
    assert clip.label == "p06/office_laser_01"
    assert not find_sessions(tmp_path / "data" / "office_laser" / "6")


def test_blink_holds_the_previous_gaze_and_pause_is_a_gap(tmp_path):
    eyes = GAZE.copy()
    eyes[200:210], eyes[210:220], eyes[220:, :3] = (0, 0, 1, 3, 3), (1, 0, 0, -1, -1), (0, 1, 0)
    write_session(tmp_path, eyes=[eyes], angles=(0, 0, 0), times=TIMES + 0.3 * (TIMES > 13))
    (clip,) = read_trials(tmp_path)
    is_before = np.arange(346, 346 + len(clip)) / 30 < TIMES[220]
    assert_allclose(clip.gaze, np.where(is_before[:, None], (0.6, 0.8, 0), (0, 0, 1)), atol=1e-6)
    assert np.isnan(clip.pose).any(axis=(1, 2)).sum() == 8


def test_trials_and_subjects_with_little_eye_signal_are_skipped(tmp_path):
    sparse = np.where((TIMES > 13)[:, None], -1, GAZE)
    write_session(tmp_path, person=8, eyes=[GAZE, sparse])
    with pytest.raises(InputError, match="eye signal over 20%"):
        read_trials(tmp_path)
    write_session(tmp_path, person=6, eyes=[GAZE] * 4 + [sparse])
    clips = read_trials(tmp_path)
    assert [clip.subject for clip in clips] == ["p06"] * 4
    assert "3 trials" in clips[0].notes[0]


@pytest.mark.parametrize("name", ["trial_results", "VR_move_T001", "Eye_gaze_T001"])
@pytest.mark.parametrize("fraction", [0.01, 0.5])
def test_truncated_file_is_named(tmp_path, name, fraction):
    path = next(write_session(tmp_path).rglob(f"{name}.csv"))
    text = path.read_text()
    path.write_text(text[:-8] if name == "trial_results" else text[: int(fraction * len(text))])
    with pytest.raises(InputError, match=rf"{name}\.csv: truncated"):
        read_trials(tmp_path)
