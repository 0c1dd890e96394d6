"""Arrays in other units, and the mistakes in them that must not be trained on."""

import numpy as np
import pytest
from motions import STANDING, make_image_walk, make_walk, save_arrays
from numpy.testing import assert_allclose, assert_array_equal

from sources.clip import Clip, ReadOptions
from sources.files import InputError
from sources.loading import read_clips
from sources.skeleton import COCO_JOINTS, COCO_PARENTS, get_up_rotation

IMAGE = ReadOptions(image_size=(1280, 720))


@pytest.fixture
def read(tmp_path):
    def save_and_read(options=None, **arrays):
        path = save_arrays(tmp_path / "a.npz", **{"fps": 30} | arrays)
        return read_clips(path, options or ReadOptions())[0]

    return save_and_read


@pytest.mark.parametrize("up", ["x", "y", "-x", "-y", "-z"])
@pytest.mark.parametrize("joints", [None, COCO_JOINTS])
@pytest.mark.parametrize("is_centred", [False, True])
def test_other_up_axis_is_refused_unless_stated(read, up, joints, is_centred):
    inverse, gaze = get_up_rotation(up).T, np.tile([0, -0.8, -0.6], (15, 1))
    pose = make_walk(15) - is_centred * make_walk(15).mean(axis=1, keepdims=True)
    with pytest.raises(InputError, match=f"a.npz: .*--up={up} "):
        read(pose=pose @ inverse, joints=joints)
    arrays = {"pose": 100 * pose @ inverse, "gaze": gaze @ inverse, "head": gaze @ inverse}
    clip = read(ReadOptions(scale=0.01, up=up), joints=joints, **arrays)
    assert_allclose(clip.pose, pose, atol=1e-5)
    assert_allclose([clip.gaze, clip.head], [gaze, gaze], atol=1e-6)


@pytest.mark.parametrize(("actual", "stated"), [("y", "-y"), ("z", "y"), ("-x", "y"), ("y", "x")])
def test_hint_names_the_file_axis_after_a_wrong_up(read, actual, stated):
    pose = make_walk() @ get_up_rotation(actual).T
    with pytest.raises(InputError, match=f"--up={actual} "):
        read(ReadOptions(up=stated), pose=pose, joints=COCO_JOINTS)


@pytest.mark.parametrize("height", [0.12, 0.7])
def test_lying_and_handstand_are_accepted(read, height):
    lying = np.tile(STANDING @ get_up_rotation("-y") + [1, 3, height], (180, 1, 1))
    for pose in (lying, make_walk(15) * [1, -1, -1] + [0, 0, 1.8]):
        assert_allclose(read(pose=pose, joints=COCO_JOINTS).pose, pose, atol=1e-6)


def test_up_z_disables_the_axis_check(read):
    pose = make_walk() @ get_up_rotation("y")
    assert_array_equal(read(ReadOptions(up="z"), pose=pose, joints=COCO_JOINTS).pose, pose)


def test_image_with_y_up_is_refused_unless_stated(read):
    pose = make_image_walk() * [1, -1] + [0, 1]
    with pytest.raises(InputError, match=r"--up.y"):
        read(pose=pose, joints=COCO_JOINTS)
    clip = read(ReadOptions(up="y"), pose=pose, joints=COCO_JOINTS)
    assert_allclose(clip.pose, make_image_walk(), atol=1e-6)
    assert_allclose(read(ReadOptions(up="-y"), pose=pose, joints=COCO_JOINTS).pose, pose)
    with pytest.raises(InputError, match="only y or -y"):
        read(ReadOptions(up="x"), pose=pose)


@pytest.mark.parametrize("sentinel", [0, -1])
@pytest.mark.parametrize("pose", [make_walk(), make_image_walk(), make_walk() - make_walk()[:, :1]])
def test_sentinels_become_nan(read, sentinel, pose):
    pose, expected = pose.copy(), pose.copy()
    for index in (np.s_[20:40], np.s_[50:60, 9], np.s_[0, 3]):
        pose[index], expected[index] = sentinel, np.nan
    assert_array_equal(read(pose=pose).pose, expected)


def test_root_at_the_origin_is_lost_only_after_a_jump(read):
    walk, image = make_walk(), make_image_walk()
    for pose in (walk - walk[0, 0], walk - walk[:, 11:12], image - image[:, 11:12]):
        assert_array_equal(read(pose=pose).pose, pose)
    image[5, 0] = image[:, 16] = 0
    assert np.isnan(read(pose=image).pose[..., 0]).sum(axis=0).tolist() == [1, *[0] * 15, 180]


@pytest.mark.parametrize("size", [(1, 1), (1280, 720)])
def test_confidence_needs_image_size(read, size):
    confidence = np.random.default_rng(0).uniform(0.3, 0.9, (180, 17))
    confidence[3, 4] = 1.15
    pose = np.dstack([make_image_walk() * size, confidence])
    with pytest.raises(InputError, match=r"--image-size .* --up z"):
        read(pose=pose)
    clip = read(IMAGE, pose=pose)
    assert_allclose(clip.pose, make_image_walk(), atol=1e-6)
    assert_allclose(clip.visibility, confidence.clip(0, 1), atol=1e-6)
    assert clip.aspect == 1280 / 720


def test_hand_in_the_unit_cube_is_never_read_as_2d(read):
    hand = np.random.default_rng(0).uniform([0.4, 0.4, 0.8], [0.5, 0.55, 0.82], (60, 21, 3))
    with pytest.raises(InputError, match=r"--image-size .* --up z"):
        read(pose=hand)
    assert_allclose(read(ReadOptions(up="z"), pose=hand).pose, hand, atol=1e-6)


@pytest.mark.parametrize("extra", ["depth", "depth and visibility", "COCO's flag"])
def test_image_size_states_that_poses_are_2d(read, extra):
    depth = make_walk()[..., 1] - make_walk()[:, 11:12, 1]
    image, is_visible = make_image_walk(), np.tile(np.arange(17) < 15, (180, 1))
    columns = {
        "depth": [image, 3 * depth],
        "depth and visibility": [image, depth, is_visible],
        "COCO's flag": [image * (1280, 720), 1 + is_visible],
    }[extra]
    with pytest.raises(InputError, match="--image-size WxH if they are landmarks"):
        read(pose=np.dstack(columns), joints=COCO_JOINTS)
    clip = read(IMAGE, pose=np.dstack(columns))
    assert_allclose(clip.pose, image, atol=1e-6)
    assert_array_equal(clip.visibility, None if extra == "depth" else is_visible)


@pytest.mark.parametrize(
    ("factor", "scale", "expected"),
    [(1000, None, "0.001"), (1000, 0.01, "0.001"), (100, None, "0.01"), (1, 0.01, "1")],
)
def test_other_unit_is_refused_with_the_right_scale(read, factor, scale, expected):
    with pytest.raises(InputError, match=rf"--scale \(probably {expected}\)"):
        read(ReadOptions(scale=scale), pose=make_walk() * factor)


def test_pixels_need_image_size(read):
    with pytest.raises(InputError, match="--image-size"):
        read(pose=make_image_walk() * 720)


@pytest.mark.parametrize("key", ["gaze", "head"])
@pytest.mark.parametrize("factor", [1, 1000])
def test_directions_are_normalized_and_points_refused(read, key, factor):
    forward, options = np.array([0, -0.96, -0.28]), ReadOptions(scale=1 / factor)
    pose, nose = make_walk() * factor, make_walk()[:, 0]
    for points in (nose, nose + 2 * forward, np.tile([3, -9, 1], (180, 1))):
        with pytest.raises(InputError, match=f"{key} is a direction"):
            read(options, pose=pose, **{key: points * factor})
    lengths = np.random.default_rng(0).uniform(0.5, 5, (180, 1))
    lengths[7] = 0  # a blink
    clip = read(options, pose=pose, **{key: lengths * forward * factor})
    assert_allclose(getattr(clip, key), np.where(lengths, forward, np.nan), atol=1e-6)


def test_options_apply_to_points_and_directions_but_not_other_cues(read):
    inverse, walk, forward = get_up_rotation("y").T, make_walk(), np.tile([0, -1, 0], (180, 1))
    stored = 100 * (walk - [0, 0, 0.9]) @ inverse
    cues = {"cup_point": stored[:, 9], "wind_direction": forward @ inverse, "force": stored[:, 9]}
    clip = read(ReadOptions(scale=0.01, up="y", floor=-0.9), pose=stored, **cues)
    assert_allclose(clip.pose, walk, atol=1e-5)
    assert_allclose(clip.extras["cup_point"], walk[:, 9], atol=1e-5)
    assert_allclose(clip.extras["wind_direction"], forward)
    assert_allclose(clip.extras["force"], stored[:, 9], rtol=1e-6)
    pixels = make_image_walk() * (1280, 720)
    clip = read(IMAGE, pose=pixels, cup_point=pixels[:, 9])
    assert_allclose(clip.extras["cup_point"], clip.pose[:, 9])
    with pytest.raises(InputError, match="--floor needs 3D"):
        read(ReadOptions(floor=1), pose=make_image_walk())


def test_point_cue_in_millimetres_beside_metres_is_refused(read):
    walk = make_walk()
    with pytest.raises(InputError, match=r"a.npz: its cup_point lies .* the pose's unit"):
        read(pose=walk, cup_point=1000 * walk[:, 9])


@pytest.mark.parametrize("row_count", [90, 179, 181])
def test_array_of_another_length_is_reported(read, row_count):
    values, shapes = np.ones((row_count, 3)), f"has shape ({row_count}, 3), and pose (180, 17, 3)"
    clip = read(pose=make_walk(), force=values, principal_point=[320, 240], camera=np.eye(4))
    (note,) = clip.notes
    assert not clip.list_cues() and f"a.npz: force {shapes}" in note
    for key in "cup_point", "wind_direction":
        with pytest.raises(InputError) as error:
            read(pose=make_walk(), **{key: values})
        assert f"a.npz: {key} {shapes}" in str(error.value)


def test_drop_joints_takes_names_and_indices_and_reattaches_children(read):
    arrays = {"pose": make_image_walk(), "visibility": np.tile(np.linspace(0, 1, 17), (180, 1))}
    clip = read(ReadOptions(layout="coco", drop_joints="LEFT_EAR, 4,left_elbow"), **arrays)
    kept = [index for index in range(17) if index not in (3, 4, 7)]
    assert clip.joints == tuple(COCO_JOINTS[index] for index in kept)
    assert clip.joints[clip.parents[clip.joints.index("left_wrist")]] == "left_shoulder"
    assert_array_equal(clip.pose, arrays["pose"][:, kept])
    assert_allclose(clip.visibility, arrays["visibility"][:, kept], atol=1e-6)
    for invalid in ("left_eer", "17", ",".join(COCO_JOINTS)):
        with pytest.raises(InputError, match="--drop-joints"):
            read(ReadOptions(layout="coco", drop_joints=invalid), **arrays)


def test_npy_needs_a_rate_and_an_unambiguous_shape(tmp_path):
    def read_array(array, **options):
        np.save(tmp_path / "a.npy", array)
        return read_clips(tmp_path / "a.npy", ReadOptions(**options))[0]

    for pose in (make_walk(), make_image_walk()):
        assert_array_equal(read_array(pose, fps=25).pose, pose)
        assert_array_equal(read_array(pose.reshape(180, -1), fps=25).pose, pose)
    clip = read_array(make_image_walk(), fps=25, layout="coco")
    assert (clip.fps, clip.joints, clip.parents) == (25, COCO_JOINTS, COCO_PARENTS)
    for cause, array, options in [
        ("--fps", make_walk(), {}),
        (r"shape \(180, 48\)", make_walk()[:, :16].reshape(180, 48), {"fps": 30}),
        ("17 joints, but .* has 25", make_walk(), {"fps": 30, "layout": "openpose"}),
        ("pickle", np.array([{}]), {"fps": 30}),
    ]:
        with pytest.raises(InputError, match=f"a.npy: .*{cause}"):
            read_array(array, **options)


def test_forecast_reads_as_past_and_first_future_without_options(read):
    gaze = np.tile([0, -0.8, -0.6], (15, 1))
    past = Clip(make_walk(15), 30, gaze=gaze, affect=np.ones((15, 2)))
    future = np.tile(past.pose[-1, :, [1, 0, 2]].T * [-1, 1, 1], (4, 1, 1))  # a quarter turn left
    arrays = past.get_streams()
    arrays |= {"past": arrays.pop("pose"), "futures": [future, future + 1]}
    clip = read(ReadOptions(scale=0.01, up="y", floor=1), joints=COCO_JOINTS, **arrays)
    assert_allclose(clip.pose, np.concatenate([past.pose, future]))
    assert_allclose(clip.gaze[14:], [[0, -0.8, -0.6], *[[0.8, 0, -0.6]] * 4], atol=1e-5)
    assert np.isnan(clip.affect[:, 0]).tolist() == [False] * 15 + [True] * 4
    with pytest.raises(InputError, match="one forecast"):
        read(past=past.pose, futures=future)
