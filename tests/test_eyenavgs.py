"""EyeNavGS, from generated traces of a head that walks along a scene tilted by 90 degrees."""

import numpy as np
import pytest

from sources.clip import ReadOptions
from sources.eyenavgs import HEADSET_LAYOUT, read_eyenavgs
from sources.files import InputError, NoRecordingError
from sources.loading import detect_format

HALF = 0.5**0.5
SETTINGS = f'Scene_Name,Quaternion,Scale\ntrain,"{-HALF}, 0, 0, {HALF}",2\n'
TIMES = np.cumsum(np.random.default_rng(0).choice([27, 28, 29], 120))  # milliseconds
GAZE_ANGLES = 0.3 * np.sin(TIMES / 200)  # radians to the left


def format_trace(
    times=TIMES, ahead=TIMES / 1000, gaze_angles=GAZE_ANGLES, turns=0 * TIMES, site="rutgers"
):
    """In the scene's axes z is up and y is ahead. Its unit is half a metre."""

    def get_quaternion(angle):
        return HALF * np.array([np.cos(angle / 2), *[np.sin(angle / 2)] * 2, np.cos(angle / 2)])

    gaze = ["GazePosX,GazePosY,GazePosZ", "GazeQX,GazeQY,GazeQZ,GazeQW"]
    order, clock = (1, "Timestamp") if site == "rutgers" else (-1, "timestep")
    head = "PositionX,PositionY,PositionZ,QuaternionX,QuaternionY,QuaternionZ,QuaternionW"
    rows = [["ViewIndex", head, *gaze[::order], clock]]
    for time, metres, gaze_angle, turn in zip(times, ahead, gaze_angles, turns):
        for eye, side in enumerate((-1, 1)):  # the eyes converge
            first, second = [(0, 0, 0), get_quaternion(turn + gaze_angle + 0.1 * side)][::order]
            position = (0.064 * side, 2 * metres, 3)
            rows.append([eye, *position, *get_quaternion(turn), *first, *second, time + 5 * eye])
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def load_trace(directory, text, settings=SETTINGS, name="user7_train.csv", layout=None):
    (directory / "train").mkdir(exist_ok=True)
    if settings:
        (directory / "scene_setting.csv").write_text(settings, encoding="utf-8-sig")
    (path := directory / "train" / name).write_text(text)
    assert detect_format(path) == "eyenavgs"
    (clip,) = read_eyenavgs(path, ReadOptions(layout=layout))
    return clip


@pytest.mark.parametrize("site", ["rutgers", "nthu"])
def test_either_site_gives_a_level_head_in_metres_at_30_fps(tmp_path, site):
    clip = load_trace(tmp_path, format_trace(site=site))
    assert (clip.subject, clip.fps) == ("user7", 30)
    seconds = TIMES[1] / 1000 + np.arange(len(clip)) / 30
    points = np.array([(0, 0, 1.5), (0, 0.25, 1.5), (-0.25, 0, 1.5), (0.25, 0, 1.5)])
    headset = load_trace(tmp_path, format_trace(site=site), layout=HEADSET_LAYOUT)
    assert np.allclose(headset.pose, points + seconds[:, None, None] * (0, 1, 0), atol=0.003)
    assert clip.joints == ("head",) and np.array_equal(clip.pose, headset.pose[:, :1])
    assert np.allclose(clip.head, (0, 1, 0), atol=1e-5)
    gaze_angle = GAZE_ANGLES[np.searchsorted(TIMES / 1000, seconds + 1e-9) - 1]
    assert np.allclose(
        clip.gaze, np.c_[-np.sin(gaze_angle), np.cos(gaze_angle), 0 * gaze_angle], atol=1e-5
    )


def test_no_frame_depends_on_a_later_sample(tmp_path):
    clip = load_trace(tmp_path, format_trace())
    for first in range(60, 66):
        later = np.arange(len(TIMES)) >= first
        other = load_trace(
            tmp_path,
            format_trace(ahead=TIMES / 1000 + later, gaze_angles=GAZE_ANGLES + 0.2 * later),
        )
        earlier = TIMES[1] + np.arange(len(clip)) * 1000 / 30 < TIMES[first] - 1e-6
        assert np.array_equal(clip.pose[earlier], other.pose[earlier])
        assert np.array_equal(clip.gaze[earlier], other.gaze[earlier])


def test_pause_and_a_gaze_that_freezes_are_lost_frames(tmp_path):
    times = TIMES + 1000 * (TIMES > 1000)
    clip = load_trace(
        tmp_path, format_trace(times, gaze_angles=np.where(TIMES < 2200, GAZE_ANGLES, 0))
    )
    assert np.isnan(clip.pose[35:55]).all() and not np.isnan(clip.pose[65:]).any()
    assert np.isnan(clip.gaze[-5:]).all() and not np.isnan(clip.gaze[65:90]).any()


@pytest.mark.parametrize(
    "gaze_angles", [-GAZE_ANGLES, 0 * GAZE_ANGLES + 0.2], ids=["in scene", "in head"]
)
def test_frozen_gaze_is_no_recording(tmp_path, gaze_angles):
    with pytest.raises(NoRecordingError, match="no live gaze"):
        load_trace(tmp_path, format_trace(turns=GAZE_ANGLES, gaze_angles=gaze_angles))


def test_scene_without_settings_is_no_recording(tmp_path):
    with pytest.raises(NoRecordingError, match="does not list its scene"):
        load_trace(tmp_path, format_trace(), name="user7_trian.csv")


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (format_trace(), None, "train.csv: .*scene_setting.csv must be"),
        (format_trace(), SETTINGS[:-12], "scene_setting.csv: truncated"),
        (format_trace(), SETTINGS.replace(",2", ",1"), "train.csv: .*another site's"),
        (format_trace()[:-2], SETTINGS, "train.csv: truncated"),
        (format_trace()[:-40] + "\n", SETTINGS, "train.csv: truncated"),
        (format_trace().replace("\n1,", "\n0,", 1), SETTINGS, "train.csv: .*in turn"),
        (format_trace().replace("GazeQW", "Other"), SETTINGS, "train.csv: .*GazeQW"),
        (
            format_trace()[:40],
            SETTINGS,
            "train.csv: truncated or damaged: its header lacks Timestamp",
        ),
        (format_trace(TIMES[::-1]), SETTINGS, "train.csv: .*timestamps must increase"),
        (
            format_trace(TIMES + 10**8 * (TIMES > 3000)),
            SETTINGS,
            "train.csv: .*timestamps must increase",
        ),
    ],
    ids=[
        "alone",
        "settings",
        "site",
        "cut",
        "short row",
        "eyes",
        "column",
        "header",
        "back",
        "leap",
    ],
)
def test_damaged_or_mismatched_files_are_named(tmp_path, text, settings, message):
    with pytest.raises(InputError, match=message) as caught:
        load_trace(tmp_path, text, settings)
    assert caught.type is InputError  # so a directory does not skip it
