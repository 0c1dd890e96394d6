"""One made-up body, saved in the layouts, units and axes that tables come in."""

import numpy as np
import pytest

from sources.clip import ReadOptions
from sources.files import InputError, NoRecordingError
from sources.loading import read_clips
from sources.skeleton import COCO_JOINTS, LAYOUTS, MEDIAPIPE_JOINTS, OPENPOSE_JOINTS

PARTS = {  # metres to the side, and height; the first that fits a name counts
    **{"nose": (0, 1.6), "eye": (0.03, 1.64), "ear": (0.07, 1.62), "mouth": (0.02, 1.56)},
    **{"neck": (0, 1.45), "shoulder": (0.2, 1.4), "elbow": (0.25, 1.1), "mid_hip": (0, 0.9)},
    **{"hip": (0.1, 0.9), "knee": (0.1, 0.5), "ankle": (0.1, 0.1), "wrist": (0.25, 0.85)},
    **{"heel": (0.1, 0.05), "foot": (0.1, 0.02), "toe": (0.1, 0.02), "": (0.26, 0.8)},
}


def make_room_pose(names=MEDIAPIPE_JOINTS):
    """(6, J, 3) metres with z up: walking along -y, with the left side at +x."""
    body = []
    for name in names:
        side, height = next(position for part, position in PARTS.items() if part in name)
        body.append([1 + side * (1 if "left" in name else -1), 1.2 - 0.1 * (height > 1.5), height])
    return np.array(body) - np.arange(6)[:, None, None] * [0, 0.02, 0]


def make_centred_pose(names=MEDIAPIPE_JOINTS):
    return make_room_pose(names) - make_room_pose(["mid_hip"])


def rotate_y_down(points):
    return points[..., [0, 2, 1]] * [1, -1, 1]


def make_image_pose(names=MEDIAPIPE_JOINTS):
    """As MediaPipe's image landmarks, whose z is the depth from the hips."""
    return rotate_y_down(make_centred_pose(names)) / 2 + [0.5, 0.5, 0]


@pytest.fixture
def read_table(tmp_path):
    def read_table(points, names=MEDIAPIPE_JOINTS, style="{name}_{axis}", above="", **flags):
        axes = "xyz"[: points.shape[2]]
        header = ",".join(style.format(name=name, axis=axis) for name in names for axis in axes)
        path, rows = tmp_path / "take.csv", points.reshape(len(points), -1)
        np.savetxt(path, rows, "%.6f", ",", header=above + header, comments="")
        return read_clips(path, ReadOptions(fps=30, **flags))[0]

    return read_table


def assert_close(pose, expected):
    np.testing.assert_allclose(pose, expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["coco", "openpose"])
@pytest.mark.parametrize("first", [0, 1])
def test_other_trackers_numbers_need_their_layout(read_table, layout, first):
    names, parents = LAYOUTS[layout]
    points, numbers = make_image_pose(names)[..., :2], range(first, first + len(names))
    clip = read_table(points, numbers)
    assert clip.joints is None and "--layout" in clip.notes[0]
    clip = read_table(points, numbers, layout=layout)
    assert (clip.joints, clip.parents) == (names, parents)
    assert_close(clip.pose, points)
    with pytest.raises(InputError, match=f"not a layout's {len(names)}"):
        read_table(make_image_pose(), range(33), layout=layout)


@pytest.mark.parametrize("style", ["{name}_{axis}", "{name}_{axis}_px"])
@pytest.mark.parametrize("width", [2, 3])
def test_pixels_need_the_images_size(read_table, style, width):
    pixels = (make_image_pose() * [1280, 720, 1280])[..., :width]
    with pytest.raises(InputError, match="--image-size"):
        read_table(pixels, style=style)
    for points in (pixels, make_image_pose()):  # what is normalised already only gains its aspect
        clip = read_table(points, style=style, image_size=(1280, 720))
        assert_close(clip.pose, make_image_pose()[..., :2])
        assert clip.aspect == 16 / 9


@pytest.mark.parametrize(
    ("points", "flags", "expected"),
    [
        (make_room_pose(), {"up": "z"}, make_room_pose()),
        (make_room_pose() * 100, {"scale": 0.01, "up": "z"}, make_room_pose()),
        (make_room_pose() * 1000, {"style": "{name}_{axis}_mm"}, make_room_pose()),
        (rotate_y_down(make_room_pose()) * [1, -1, -1], {"up": "y"}, make_room_pose()),
        (rotate_y_down(make_room_pose()), {"up": "-y"}, make_room_pose()),
        (rotate_y_down(make_centred_pose()), {"up": "-y"}, make_centred_pose()),
        (rotate_y_down(make_centred_pose()), {"style": "world_{name}_{axis}"}, make_centred_pose()),
        (make_centred_pose(), {"up": "z"}, make_centred_pose()),
    ],
)
def test_3d_is_in_metres_with_z_up_and_the_pelvis_first(read_table, points, flags, expected):
    clip = read_table(points, **flags)
    assert clip.joints == ("pelvis", *MEDIAPIPE_JOINTS)
    assert_close(clip.pose[:, 1:], expected)
    assert_close(clip.pose[:, 0], expected[:, 23:25].mean(axis=1))
    assert [clip.parents[1 + joint] for joint in (0, 11, 13, 23, 25)] == [0, 0, 12, 0, 24]


def test_openpose_mid_hip_is_replaced_by_the_pelvis(read_table):
    clip = read_table(make_room_pose(OPENPOSE_JOINTS), range(25), layout="openpose")
    assert clip.joints[:3] == ("pelvis", "nose", "neck") and clip.parents[:4] == (-1, 2, 0, 2)
    assert len(clip.joints) == 25


def test_3d_without_all_its_z_is_refused(read_table):
    with pytest.raises(InputError, match="--up"):
        read_table(rotate_y_down(make_centred_pose())[..., :2])
    points = make_room_pose()
    points[:, 15, 2] = np.nan
    with pytest.raises(InputError, match="no z of left_wrist"):
        read_table(points, up="z")


@pytest.mark.parametrize(
    ("points", "up"),
    [
        (rotate_y_down(make_room_pose()) * [1, -1, -1], "y"),
        (rotate_y_down(make_centred_pose()) * [1, -1, -1], "y"),
        (rotate_y_down(make_centred_pose()) + np.array([0.5, 0.2, 3]), "-y"),
    ],
)
def test_3d_on_its_side_names_the_axis(read_table, points, up):
    with pytest.raises(InputError, match=f"--up.{{1,2}}{up}"):
        read_table(points)


def test_depth_beside_image_landmarks_is_left_out(read_table):
    assert_close(
        read_table(make_image_pose() + np.array([0, 0, 2])).pose, make_image_pose()[..., :2]
    )


def test_names_on_a_line_above_x_and_y(read_table):
    above = "scorer\n" + ",".join(np.repeat(COCO_JOINTS, 2)) + "\n"
    clip = read_table(make_image_pose(COCO_JOINTS)[..., :2], COCO_JOINTS, "{axis}", above)
    assert clip.joints == COCO_JOINTS
    assert_close(clip.pose, make_image_pose(COCO_JOINTS)[..., :2])


def test_what_is_left_out_is_named(read_table):
    assert (
        "points left out: tail_x (1 in all)"
        in read_table(make_image_pose()[:, :2, :2], ["nose", "tail"]).notes
    )


@pytest.mark.parametrize(
    "names",
    [
        ["left_wrist", "right_wrist", "left_thumb_tip", "left_ring_finger_tip"],
        ["wrist", "thumb_cmc", "index_finger_tip"],
        ["face_0", "face_1"],
        range(21),
        range(468),
    ],
)
def test_hands_or_a_face_are_no_recording(read_table, names):
    with pytest.raises(NoRecordingError, match=r"take\.csv"):
        read_table(np.full((3, len(names), 2), 0.5), names)


def test_part_of_a_layout_has_no_names_unless_it_is_mediapipes_upper_body(read_table):
    points = make_image_pose(OPENPOSE_JOINTS[:14])[..., :2]
    clip = read_table(points, range(14))
    assert clip.joints is None and clip.parents is None
    assert_close(clip.pose, points)
    with pytest.raises(InputError, match="not a layout's 33"):
        read_table(points, range(14), layout="mediapipe")
    clip = read_table(make_image_pose()[:, :25, :2], range(25), layout="mediapipe")
    assert clip.joints == MEDIAPIPE_JOINTS[:25]


def test_z_is_a_coordinate_unless_the_table_is_mediapipes(read_table):
    assert_close(
        read_table(make_room_pose(COCO_JOINTS), COCO_JOINTS).pose[:, 1:],
        make_room_pose(COCO_JOINTS),
    )
    assert_close(read_table(make_image_pose()).pose, make_image_pose()[..., :2])


@pytest.mark.parametrize(
    ("points", "names"),
    [
        (make_room_pose(), MEDIAPIPE_JOINTS),
        (rotate_y_down(make_centred_pose()), MEDIAPIPE_JOINTS),
        (make_image_pose(COCO_JOINTS), COCO_JOINTS),
        (make_image_pose(["nose", "left_wrist"]), ["nose", "left_wrist"]),
    ],
)
def test_values_that_contradict_the_names_are_refused_with_both_flags(read_table, points, names):
    with pytest.raises(InputError, match=r"--up.*--image-size"):
        read_table(points, names)
    assert read_table(points, names, image_size=(640, 480)).pose.shape[2] == 2


@pytest.mark.parametrize("size", [(1, 1), (640, 480)])
def test_image_with_y_up_needs_the_flag(read_table, size):
    expected = make_image_pose()[..., :2]
    points = (expected * [1, -1] + [0, 1]) * size
    with pytest.raises(InputError, match="--up y"):
        read_table(points, image_size=size)
    assert_close(read_table(points, image_size=size, up="y").pose, expected)
    assert_close(read_table(points, image_size=size, up="-y").pose, points / size)  # a handstand


def test_joints_that_mediapipe_lacks_are_kept(read_table):
    names = ["Head", "Neck", "SpineMid", "ElbowLeft", "HandLeft", "HipLeft", "HipRight", "r_foot"]
    points = make_room_pose(
        ["nose", "neck", "elbow", "left_elbow", "wrist", "left_hip", "hip", "foot"]
    )
    clip = read_table(points, names)
    parents = {joint: clip.joints[parent] for joint, parent in zip(clip.joints, clip.parents)}
    assert len(clip.joints) == 9 and {"mid_spine", "right_foot"} < set(clip.joints)
    assert (parents["head"], parents["left_hand"]) == ("neck", "left_elbow")
    assert_close(clip.pose[:, clip.joints.index("head")], points[:, 0])
    assert len(read_table(points, names, layout="mediapipe").joints) == 4
