"""BVH files written here, against positions worked out by hand."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sources import bvh, files
from sources.clip import ReadOptions
from sources.files import InputError
from sources.skeleton import get_mirror_order, get_up_rotation

ROTATIONS = ["Yrotation", "Xrotation", "Zrotation"]
POSITIONS = ["Xposition", "Yposition", "Zposition"]
# Centimetres, y up, facing +z. Ankle to head is 150 along the bones.
# A row is name, parent, offset, channels.
PERSON = [
    ("Hips", -1, (0, 0, 0), POSITIONS + ROTATIONS),
    ("Chest", 0, (0, 40, 0), ROTATIONS),
    ("Head", 1, (0, 20, 0), ROTATIONS),
    ("", 2, (0, 15, 0), []),
    ("LeftUpLeg", 0, (10, 0, 0), ROTATIONS),
    ("LeftFoot", 4, (0, -80, 0), ROTATIONS),
    ("", 5, (0, -5, 15), []),
    ("RightUpLeg", 0, (-10, 0, 0), ROTATIONS),
    ("RightFoot", 7, (0, -80, 0), ROTATIONS),
    ("", 8, (0, -5, 15), []),
]


def format_bvh(skeleton, values, frame_time="0.0333333"):
    def format_joint(j):
        name, parent, offset, channels = skeleton[j]
        lines = [f"{'JOINT' if parent >= 0 else 'ROOT'} {name}" if name else "End Site", "{"]
        lines.append("OFFSET {} {} {}".format(*offset))
        if name:
            lines.append(" ".join(["CHANNELS", str(len(channels)), *channels]))
        return [
            *lines,
            *(line for k, row in enumerate(skeleton) if row[1] == j for line in format_joint(k)),
            "}",
        ]

    rows = [" ".join(f"{value:.5f}" for value in row) for row in values]
    header = [
        "HIERARCHY",
        *format_joint(0),
        "MOTION",
        f"Frames: {len(rows)}",
        f"Frame Time: {frame_time}",
    ]
    return "\n".join([*header, *rows, ""])


def make_motion(skeleton, frames=12, **given):
    """Every joint at rest, but for the channels given as Head_Yrotation=..."""
    columns = [
        given.get(
            f"{name}_{channel}", offset[POSITIONS.index(channel)] if channel in POSITIONS else 0
        )
        for name, _, offset, channels in skeleton
        for channel in channels
    ]
    return np.stack([np.broadcast_to(column, frames) for column in columns], axis=1).astype(float)


def make_walk(skeleton=PERSON, **given):
    return make_motion(
        skeleton, **{"Hips_Yposition": 85, "Hips_Zposition": 4 * np.arange(12)} | given
    )


def map_offsets(skeleton, change):
    return [
        (name, parent, change(*offset), channels) for name, parent, offset, channels in skeleton
    ]


def add_root(dummy, skeleton):
    return [dummy, *((name, parent + 1, *rest) for name, parent, *rest in skeleton)]


SIX = [
    (name, parent, offset, POSITIONS + ROTATIONS if name else [])
    for name, parent, offset, _ in PERSON
]
WALK = format_bvh(PERSON, make_walk())


def read_bvh(path, scale=None, up=None):
    (clip,) = bvh.read_bvh(path, ReadOptions(scale=scale, up=up))
    return clip


@pytest.fixture
def save_bvh(tmp_path):
    def write_file(text):
        path = tmp_path / "ein Spaziergang é.bvh"
        path.unlink(missing_ok=True)  # overwriting makes some file systems wait for the disk
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


def test_metres_z_up_and_not_mirrored(save_bvh):
    clip = read_bvh(path := save_bvh(WALK))
    last = dict(zip(clip.joints, clip.pose[-1]))
    assert_allclose(last["Hips"], [0, -0.44, 0.85], atol=1e-6)
    assert_allclose(last["Head_end"], [0, -0.44, 1.6], atol=1e-6)
    assert_allclose(last["LeftFoot_end"], [0.1, -0.59, 0], atol=1e-6)  # facing -y, the left is +x
    assert clip.parents == tuple(row[1] for row in PERSON)
    assert get_mirror_order(clip.joints) == [0, 1, 2, 3, 7, 8, 9, 4, 5, 6]
    assert (clip.fps, clip.gaze, clip.source, clip.name) == (30, None, str(path), path.stem)
    assert "adult" in clip.notes[0] and "stand-in" in clip.notes[-1]


def test_any_unit_gives_an_adult_unless_a_scale_is_given(save_bvh):
    metres = read_bvh(save_bvh(WALK)).pose
    inches = save_bvh(
        format_bvh(map_offsets(PERSON, lambda *xyz: np.divide(xyz, 2.54)), make_walk() / 2.54)
    )
    assert_allclose(read_bvh(inches).pose, metres, atol=1e-5)
    half = read_bvh(inches, scale=0.0127)
    assert_allclose(half.pose, metres / 2, atol=1e-5)
    assert "scale" not in str(half.notes)


@pytest.mark.parametrize(
    "resave",
    [
        str.lower,
        str.upper,
        lambda text: "\ufeff\n" + text.replace("\n", " \r\n\r\n\t"),
        lambda text: text.replace("\n{\n", " { ").replace("\n}", "}").rstrip(),
        lambda text: text.replace("Frames: 12", "Frames :11"),
        lambda text: re.sub("(ROOT|JOINT) ", r"\1 Football:", text),
        lambda text: re.sub("(ROOT|JOINT) ", r"\1 Headless 01 ", text),
        lambda text: text.replace("Left", "Bip L ").replace("Right", "Bip R "),
        lambda text: re.sub("(Left|Right)Foot", "Foot", text),
    ],
)
def test_spelling_does_not_change_the_clip(save_bvh, resave):
    clean, clip = read_bvh(save_bvh(WALK)), read_bvh(save_bvh(resave(WALK)))
    assert np.array_equal(clip.pose, clean.pose) and np.array_equal(clip.head, clean.head)
    assert get_mirror_order(clip.joints) == get_mirror_order(clean.joints)
    assert len(set(clip.joints)) == len(PERSON)


@pytest.mark.parametrize("pelvis", ["Hips", "Body"])
@pytest.mark.parametrize("channels", [[], POSITIONS + ROTATIONS])
def test_dummy_root_is_left_out_and_positions_replace_offsets(save_bvh, pelvis, channels):
    skeleton = add_root(
        ("Stage", -1, (0, 0, 0), channels),
        [("Hips", -1, (5, 90, -400), POSITIONS + ROTATIONS), *PERSON[1:]],
    )
    clip = read_bvh(
        save_bvh(
            format_bvh(skeleton, make_walk(skeleton, Hips_Xposition=0)).replace("Hips", pelvis)
        )
    )
    assert clip.joints[0] == pelvis
    assert_allclose(clip.pose, read_bvh(save_bvh(WALK)).pose, atol=1e-6)


def test_moving_dummy_root_carries_the_body_and_its_other_children_are_left_out(save_bvh):
    skeleton = [
        *add_root(("root", -1, (0, 0, 0), POSITIONS), PERSON),
        ("ik_foot_root", 0, (0, 0, 0), ROTATIONS),
    ]
    clip = read_bvh(save_bvh(format_bvh(skeleton, make_walk(skeleton, root_Xposition=100))))
    assert_allclose(clip.pose - [1, 0, 0], read_bvh(save_bvh(WALK)).pose, atol=1e-6)


def test_named_joints_without_length_stay_and_such_end_sites_go(save_bvh):
    skeleton = [*PERSON, ("Belt", 0, (0, 0, 0), ROTATIONS), ("", 10, (0, 0, 0), [])]
    clip = read_bvh(save_bvh(format_bvh(skeleton, make_walk(skeleton))))
    assert clip.joints[10:] == ("Belt",) and np.array_equal(clip.pose[:, 10], clip.pose[:, 0])


def test_head_direction_follows_the_head_even_if_it_never_looks_ahead(save_bvh):
    assert_allclose(read_bvh(save_bvh(WALK)).head, [[0, -1, 0]] * 12, atol=1e-6)
    aside = read_bvh(save_bvh(format_bvh(PERSON, make_walk(Head_Yrotation=90, Head_Xrotation=30))))
    assert_allclose(aside.head, [[0.75**0.5, 0, -0.5]] * 12, atol=1e-6)  # to the left, and down


@pytest.mark.parametrize("toes", [True, False])
def test_rest_pose_along_x_takes_up_and_forward_from_the_motion(save_bvh, toes):
    person = PERSON if toes else [(n, p, o if n else (0, 0, 0), c) for n, p, o, c in PERSON]
    lying = map_offsets(
        person, lambda x, y, z: (y, z, x)
    )  # the head is along +x, and its nose along +y
    clip = read_bvh(save_bvh(format_bvh(lying, make_walk(Hips_Yrotation=90, Hips_Zrotation=90))))
    assert_allclose(clip.pose[0, 2], [0, 0, 1.45], atol=1e-6)
    assert_allclose(clip.head, [[0, -1, 0]] * 12, atol=1e-6)


def test_z_up_files_whether_the_rest_pose_or_only_the_motion_shows_it(save_bvh):
    expected = read_bvh(save_bvh(WALK))
    path = {"Hips_Yposition": -4 * np.arange(12), "Hips_Zposition": 85}
    upright = format_bvh(map_offsets(PERSON, lambda x, y, z: (x, -z, y)), make_walk(**path))
    for text in (upright, format_bvh(PERSON, make_walk(**path, Hips_Xrotation=90))):
        clip = read_bvh(save_bvh(text))
        assert_allclose(clip.pose, expected.pose, atol=1e-6)
        assert_allclose(clip.head, expected.head, atol=1e-6)
        assert "BVH's z axis taken as up" in clip.notes


@pytest.mark.parametrize("tilt", [90, -90, 180])
@pytest.mark.parametrize("z", [0, 85])
def test_lying_down_or_a_handstand_changes_neither_up_nor_size(save_bvh, tilt, z):
    height = 110 if tilt == 180 else 12
    clip = read_bvh(
        save_bvh(
            format_bvh(
                PERSON, make_walk(Hips_Xrotation=tilt, Hips_Yposition=height, Hips_Zposition=z)
            )
        )
    )
    assert_allclose(clip.pose[:, 0], [[0, -z / 100, height / 100]] * 12, atol=1e-6)


def test_skeleton_with_unknown_names_has_no_head_direction(save_bvh):
    clip = read_bvh(save_bvh(WALK.replace("Head", "Kopf").replace("Foot", "Fuss")))
    assert clip.head is None
    assert clip.pose[0, 0, 2] == pytest.approx(0.85 * 1.15 / (0.9 + np.hypot(0.05, 0.15)))


@pytest.mark.parametrize("heights", [[0], [0, 0, 0], [0, 150]])
def test_calibration_frames_are_dropped(save_bvh, heights):
    calibration = make_motion(PERSON, len(heights), Hips_Yposition=heights)
    clip = read_bvh(save_bvh(format_bvh(PERSON, np.vstack([calibration, make_walk()]))))
    assert np.array_equal(clip.pose, read_bvh(save_bvh(WALK)).pose) and len(clip.head) == 12
    assert "opening calibration pose dropped" in clip.notes


@pytest.mark.parametrize("z", [0, 60 * np.arange(12), 30 * np.arange(-4, 8).clip(0)])
def test_stillness_and_fast_starts_are_not_calibration(save_bvh, z):
    assert len(read_bvh(save_bvh(format_bvh(PERSON, make_walk(Hips_Zposition=z))))) == 12


def test_nan_marks_a_lost_frame_and_blocks_join_up(save_bvh, monkeypatch):
    expected, values = read_bvh(save_bvh(WALK)).pose.copy(), make_walk()
    expected[[0, 6]] = values[[0, 6]] = np.nan
    monkeypatch.setattr(bvh, "BLOCK_ROWS", 5)
    assert_allclose(read_bvh(save_bvh(format_bvh(PERSON, values))).pose, expected)


@pytest.mark.parametrize("up", ["x", "z", "-x", "-y", "-z"])
@pytest.mark.parametrize("pelvis", [0, 85])
def test_skeleton_built_along_any_axis_stands_upright(save_bvh, up, pelvis):
    turn = get_up_rotation("y") @ get_up_rotation(up).T
    values = make_walk(Hips_Yposition=pelvis)
    expected = read_bvh(save_bvh(format_bvh(PERSON, values)))
    values[:, :3] = values[:, :3] @ turn
    clip = read_bvh(save_bvh(format_bvh(map_offsets(PERSON, lambda *xyz: xyz @ turn), values)))
    assert_allclose(clip.pose, expected.pose, atol=1e-6)
    assert_allclose(clip.head, expected.head, atol=1e-6)


def test_without_a_floor_upside_down_is_righted_and_sideways_needs_up(save_bvh):
    flipped = save_bvh(format_bvh(PERSON, make_walk(Hips_Yposition=0, Hips_Zrotation=180)))
    assert read_bvh(flipped).pose[0, 2, 2] == pytest.approx(0.6)
    assert read_bvh(flipped, up="y").pose[0, 2, 2] == pytest.approx(-0.6)
    sideways = save_bvh(format_bvh(PERSON, make_motion(PERSON, Hips_Xrotation=90)))
    with pytest.raises(InputError, match="--up"):
        read_bvh(sideways)
    assert read_bvh(sideways, up="z").pose[0, 2, 2] == pytest.approx(0.6)


@pytest.mark.parametrize("twist", ["LeftFoot RightFoot", "Head", "Chest"])
def test_the_nose_is_one_axis_whatever_is_turned_throughout(save_bvh, twist):
    lying = map_offsets(PERSON, lambda x, y, z: (y, z, x))
    turns = {f"{joint}_Xrotation": 65 for joint in twist.split()}
    clip = read_bvh(
        save_bvh(format_bvh(lying, make_walk(Hips_Yrotation=90, Hips_Zrotation=90, **turns)))
    )
    angle = 0 if "Foot" in twist else np.radians(65)
    assert_allclose(clip.head, [[np.sin(angle), -np.cos(angle), 0]] * 12, atol=1e-6)


def test_rig_that_twists_the_neck_by_a_quarter_turn_still_looks_ahead(save_bvh):
    lying = map_offsets(PERSON, lambda x, y, z: (y, z, x))
    values = make_walk(Hips_Yrotation=90, Hips_Zrotation=90, Head_Xrotation=90)
    assert_allclose(
        read_bvh(save_bvh(format_bvh(lying, values))).head, [[0, -1, 0]] * 12, atol=1e-6
    )


def test_files_that_differ_only_in_end_sites_share_a_skeleton(save_bvh):
    stubs = [(name, parent, at if name else (0, 0, 0), rest) for name, parent, at, rest in PERSON]
    long, short = read_bvh(save_bvh(WALK)), read_bvh(save_bvh(format_bvh(stubs, make_walk())))
    other = read_bvh(save_bvh(WALK.replace("Chest", "Spine")))
    cut, same, apart = bvh.unify_end_sites([long, short, other])
    assert same is short and apart is other
    assert (cut.joints, cut.parents) == (short.joints, short.parents)
    assert np.array_equal(cut.pose, short.pose)
    grown = bvh.match_end_sites(short, long.joints, long.parents)
    assert np.array_equal(grown.pose, long.pose[:, [0, 1, 2, 2, 4, 5, 5, 7, 8, 8]])


@pytest.mark.parametrize("speed", [0, 20])
@pytest.mark.parametrize(("joint", "height"), [("Chest", 125), ("Head", 145)])
def test_world_positions_in_the_channels_are_refused(save_bvh, speed, joint, height):
    z = speed * np.arange(12)
    world = {f"{joint}_Yposition": height, f"{joint}_Zposition": z}
    with pytest.raises(InputError, match=f"bone to '{joint}'.*world positions"):
        read_bvh(save_bvh(format_bvh(SIX, make_walk(SIX, Hips_Zposition=z, **world))))


def test_prop_may_move_freely(save_bvh):
    skeleton = [*PERSON, ("Ball", 0, (0, 0, 30), POSITIONS)]
    clip = read_bvh(
        save_bvh(format_bvh(skeleton, make_walk(skeleton, Ball_Xposition=10 * np.arange(12))))
    )
    assert clip.pose[-1, -1, 0] == pytest.approx(1.1)


def get_matrix(channel, degrees):
    c, s = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return {
        "X": [[1, 0, 0], [0, c, -s], [0, s, c]],
        "Y": [[c, 0, s], [0, 1, 0], [-s, 0, c]],
        "Z": [[c, -s, 0], [s, c, 0], [0, 0, 1]],
    }[channel[0]]


def compute_reference_transforms(skeleton, row):
    numbers, world = iter(row), []
    for _, parent, offset, channels in skeleton:
        local = np.eye(4)
        local[:3, 3] = offset
        for channel in channels:
            if channel in POSITIONS:
                local[POSITIONS.index(channel), 3] = next(numbers)
            else:
                local[:3, :3] = local[:3, :3] @ get_matrix(channel, next(numbers))
        world.append(world[parent] @ local if parent >= 0 else local)
    return np.array(world)


def make_random_skeleton(rng):
    skeleton, open_joints = [], []
    for j in range(rng.integers(1, 12)):
        parent = open_joints[-1] if j else -1
        kinds = (
            [ROTATIONS, ROTATIONS, POSITIONS + ROTATIONS, ROTATIONS[:1], []][rng.integers(5)]
            if j
            else POSITIONS + ROTATIONS
        )
        skeleton.append(
            (f"bone {j}", parent, rng.normal(size=3).round(3), rng.permutation(kinds).tolist())
        )
        open_joints.append(len(skeleton) - 1)
        if rng.random() < 0.3:
            skeleton.append(("", len(skeleton) - 1, rng.normal(size=3).round(3), []))
        del open_joints[rng.integers(1, len(open_joints) + 1) :]
    return skeleton


def test_random_skeletons_agree_with_one_matrix_at_a_time(save_bvh):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        skeleton = make_random_skeleton(rng)
        values = rng.uniform(-180, 180, (3, sum(len(row[3]) for row in skeleton)))
        text = format_bvh(skeleton, values).replace(" ", rng.choice([" ", "\t", "  "]))
        joints, parsed, _ = bvh.parse_bvh(
            save_bvh(text.replace("\n", rng.choice(["\n", "\r\n", "\r"])))
        )
        positions, axes = bvh.compute_kinematics(joints, parsed, head=len(joints) - 1)
        expected = np.array([compute_reference_transforms(skeleton, row) for row in values])
        assert [(joint.name, [-1, *joint.lineage][-2]) for joint in joints] == [
            row[:2] for row in skeleton
        ]
        assert_allclose(positions, expected[:, :, :3, 3], atol=2e-3, err_msg=f"seed {seed}")
        assert_allclose(axes, expected[:, -1, :3, :3].transpose(0, 2, 1), atol=1e-5)


def test_numbers_of_any_spelling_read_as_python_reads_them():
    rng = np.random.default_rng(0)
    spellings = ["{:.0f}", "{:.0f}.", "{:+.2f}", "{:.6f}", "{:.11f}", "{:.3e}", "{:.20f}"]
    for _ in range(100):
        chosen = rng.choice(spellings, rng.integers(1, 3))
        cells = [
            rng.choice(chosen).format(x)
            for x in rng.normal(size=4) * 10.0 ** rng.integers(-4, 4, 4)
        ]
        cells += ["-.5", "-0.0"] if rng.random() < 0.3 else cells[:2]
        assert bvh.parse_rows([" ".join(cells[:3]), "\t".join(cells[3:])]).ravel().tolist() == [
            *map(float, cells)
        ]
    for junk in ("1.2.3", ".-5", "-.", ".", "1-2", "1.-2", "1/2", "1-2.5", "1e2.5", "..5", "1.-"):
        with pytest.raises(ValueError):
            bvh.parse_rows([f"1.5 {junk} 2"])


@pytest.mark.filterwarnings("error")
def test_random_damage_gives_a_clip_or_one_line(save_bvh):
    rng = np.random.default_rng(0)
    pieces = re.split(r"(\s)", format_bvh(PERSON, make_walk()[:2]))
    junk = ["", "\n", "\0", "{", "}", "é", "JOINT", "End", "OFFSET"]
    junk += ["nan", "inf", "1e39", "1e8", "-1", "0"]
    refused = 0
    for _ in range(250):
        damaged = list(pieces)
        for at in rng.integers(len(pieces), size=rng.integers(1, 3)):
            damaged[at] = junk[rng.integers(len(junk))]
        path = save_bvh("".join(damaged))
        try:
            assert np.isfinite(read_bvh(path).pose).any()
        except InputError as error:
            assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
            refused += 1
    assert 100 < refused < 250


def test_file_cut_anywhere_before_its_last_number_is_refused(save_bvh):
    for end in np.random.default_rng(0).integers(WALK.rindex(" "), size=60):
        with pytest.raises(InputError):
            read_bvh(save_bvh(WALK[:end]))


def test_frame_times_as_printed(save_bvh):
    rates = {
        ".0083333": 120,
        "0.033": 30,
        "0.017": 60,
        "0.025": 40,
        "0.03": 1 / 0.03,
        "0.033367": 29.97,
    }
    for frame_time, fps in rates.items():
        assert read_bvh(save_bvh(format_bvh(PERSON, make_walk(), frame_time))).fps == pytest.approx(
            fps, abs=1e-3
        )


BAD = [
    ("empty", ""),
    ("expected UTF-8 text with HIERARCHY", WALK.encode("utf-16")),
    ("MOTION", WALK[:200]),
    ("states 999999999999 frames and holds 12", WALK.replace("Frames: 12", "Frames: 999999999999")),
    ("states 0 frames", WALK[: WALK.index("0.0333333") + 9].replace("Frames: 12", "Frames: 0")),
    ("from 1 to 12 is not 24 numbers", WALK[: WALK.rindex(" ")]),
    ("is not 24", format_bvh(PERSON, make_walk()[:, 1:])),
    ("1 to 12", WALK.replace("44.00000", "inf")),
    ("1 to 12", WALK.replace("85.00000", "85,0")),
    ("257 to 300", format_bvh(PERSON, make_motion(PERSON, 300))[:-8] + "x"),
    ("every frame holds NaN", WALK.replace("85.00000", "nan")),
    ("Frame Time must be", WALK.replace("0.0333333", "0")),
    ("'CHANNELS'", WALK.replace("0 40 0", "0 40")),
    ("expected a joint with OFFSET.*'JOINT Chest", WALK.replace("OFFSET 0 40 0", "")),
    ("found 'Xscale", WALK.replace("Xposition", "Xscale")),
    ("found 'JOINT Chest OFFSET", WALK.replace("Chest\n{", "Chest")),
    ("found ''", WALK.replace("}\nMOTION", "MOTION")),
    ("one body to each file", WALK.replace("MOTION", "ROOT Partner\n{\n}\nMOTION")),
    ("exceeds 1000 joints", WALK.replace("JOINT Chest", "JOINT a { OFFSET 0 0 0\n" * 1000)),
    ("reaches 0: .*zeros", format_bvh(SIX, 0 * make_walk(SIX))),
    ("pass --scale", format_bvh(map_offsets(PERSON, lambda *_: (0, 0, 0)), make_walk())),
]


@pytest.mark.parametrize(("cause", "text"), BAD, ids=[cause for cause, _ in BAD])
def test_bad_files_are_refused_with_their_cause(save_bvh, cause, text):
    path = save_bvh(text)
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}: .*{cause}"):
        read_bvh(path)


def test_small_file_cannot_unfold_past_the_size_limit(save_bvh, monkeypatch):
    skeleton = [("Hips", -1, (0, 0, 0), ROTATIONS[:1]), *[("", 0, (0, 1, 0), [])] * 50]
    monkeypatch.setattr(files, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="larger than the limit"):
        read_bvh(save_bvh(format_bvh(skeleton, np.zeros((100, 1)))))
