"""The landmark CSV reader, on small files written here."""

import numpy as np
import pytest

from sources.clip import ReadOptions
from sources.files import InputError
from sources.landmarks import read_landmarks
from sources.skeleton import MEDIAPIPE_JOINTS, MEDIAPIPE_PARENTS

POINTS = np.random.default_rng(0).uniform(0.1, 0.9, (12, 33, 4)).round(4)  # x, y, z, visibility
POINTS[..., 1] = np.sort(POINTS[..., 1])  # the head is at the top
FIELDS = ("x", "y", "z", "visibility")
ALL, FEW = range(33), [0, 11, 15]
FRAMES = np.arange(12)
STYLES = [
    lambda j, f: f"{f[0]}{j}",
    lambda j, f: f"L{j}_{f}",
    lambda j, f: f"landmark_{j}_{f}",
    lambda j, f: f"{f.upper()}_{MEDIAPIPE_JOINTS[j].upper()}",
    lambda j, f: f"{MEDIAPIPE_JOINTS[j]}_{f}",
    lambda j, f: f"{MEDIAPIPE_JOINTS[j]}_{f}".title().replace("_", ""),
    lambda j, f: f"PoseLandmark.{MEDIAPIPE_JOINTS[j].upper()}.{f}",
    lambda j, f: f"{j} {MEDIAPIPE_JOINTS[j].replace('_', ' ')} ({f})",
    lambda j, f: f"{MEDIAPIPE_JOINTS[j].replace('left_', 'L').replace('right_', 'R')}_{f}",
    lambda j, f: f"{MEDIAPIPE_JOINTS[j].replace('left', 'l').replace('right', 'r')}_{f}",
]


def make_wide(points=POINTS, joints=FEW, style=STYLES[4], **others):
    header = [*others, *(style(j, f) for j in joints for f in FIELDS)]
    rows = [
        [*(v[t] for v in others.values()), *points[t, list(joints)].flat]
        for t in range(len(points))
    ]
    return [header, *rows]


def make_long(points=POINTS, joints=FEW, label=str, **others):
    rows = [
        [*(v[t] for v in others.values()), label(j), *points[t, j]]
        for t in range(len(points))
        for j in joints
    ]
    return [[*others, "landmark", *FIELDS], *rows]


def format_csv(rows, delimiter=","):
    return "".join(delimiter.join(str(cell) for cell in row) + "\n" for row in rows)


def join_columns(left, right):
    return [a + b for a, b in zip(left, right)]


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(content, fps=None, **flags):
        path = tmp_path / "my café.csv"
        path.write_bytes((content if isinstance(content, str) else format_csv(content)).encode())
        return read_landmarks(path, ReadOptions(fps=fps, **flags))[0]

    return read_csv


def assert_matches(clip, joints=FEW, lost=(), fps=25):
    expected = POINTS[:, list(joints)].astype(np.float32)
    expected[list(lost)] = np.nan
    np.testing.assert_array_equal(clip.pose, expected[..., :2])
    np.testing.assert_array_equal(clip.visibility, expected[..., 3])
    assert clip.joints == tuple(MEDIAPIPE_JOINTS[j] for j in joints)
    assert clip.fps == fps


@pytest.mark.parametrize("style", STYLES)
def test_every_style_of_name(read_csv, style):
    clip = read_csv(make_wide(joints=ALL, style=style), 25)
    assert_matches(clip, ALL)
    assert (clip.parents, clip.name, clip.affect) == (MEDIAPIPE_PARENTS, "my café", None)


def test_subset_takes_mediapipes_order_and_nearest_ancestors(read_csv):
    clip = read_csv(make_wide(joints=[20, 12, 11, 15, 16]), 25)
    assert_matches(clip, [11, 12, 15, 16, 20])
    assert clip.parents == (-1, -1, 0, 1, 3)


def test_numbers_from_one(read_csv):
    assert_matches(read_csv(make_long(joints=ALL, label=lambda j: j + 1.0), 25), ALL)
    holistic = np.concatenate([POINTS, POINTS * [1, 1, 1, 0]], axis=1)
    rows = make_wide(holistic, range(54), lambda j, f: f"{f[0]}{j + 1}")
    assert_matches(read_csv(rows, 25, layout="mediapipe"), ALL)


@pytest.mark.parametrize("suffix", ["", ".1"])
def test_right_eye_outer_named_twice(read_csv, suffix):
    def format_name(j, f):
        return STYLES[3](6 if j == 4 else j, f) + suffix * (j == 6)

    assert_matches(read_csv(make_wide(joints=ALL, style=format_name), 25), ALL)


@pytest.mark.parametrize(
    "other", ["face_{j}_{f}", "left_hand_{f}{j}", "world_{n}_{f}", "{n}_{f}_px", "{n}_speed_{f}"]
)
def test_other_points_are_left_out(read_csv, other):
    extra = make_wide(
        POINTS * 500, style=lambda j, f: other.format(j=j, f=f, n=MEDIAPIPE_JOINTS[j])
    )
    assert_matches(
        read_csv(join_columns(extra, make_wide(date=["1 May"] * 12, inference_time=FRAMES % 3)), 25)
    )


def test_long_file_may_spell_a_landmark_in_several_ways(read_csv):
    rows = make_long(label=MEDIAPIPE_JOINTS.__getitem__, frame=FRAMES)
    rows[1][1], rows[2][1] = "NOSE ", "Left Shoulder"
    assert_matches(read_csv(rows, 25))


def test_long_file_with_face_rows_or_sorted_by_landmark(read_csv):
    header, *body = make_long(frame=FRAMES, type=["pose"] * 12)
    assert_matches(
        read_csv([header, *make_long(POINTS / 2, frame=FRAMES, type=["face"] * 12)[1:], *body], 25)
    )
    assert_matches(read_csv([header, *sorted(body, key=lambda row: row[2])], 25))


@pytest.mark.parametrize(
    "respell",
    [
        lambda t: "\ufeff" + t.replace("\n", "\r\n"),
        lambda t: t.replace("\n", "\r\r\n"),
        lambda t: t.replace("\n", "\r").rstrip(),
        lambda t: "sep=;\n" + t.replace(",", ";").replace(".", ","),
        lambda t: "Take 3, by the window\n\n" + t + ",,,\n  \n# the end\n",
        lambda t: t.replace(",", ", "),
        lambda t: t.replace("\n", ",\n").replace(",\n", "\n", 1),
        lambda t: '"' + t.replace(",", '","').replace(".", ",").replace("\n", '"\n"')[:-1],
        lambda t: t.replace("\n5,", "\n" + t.splitlines()[0] + "\n5,"),
    ],
)
@pytest.mark.parametrize("layout", [make_wide, make_long])
def test_spelling_does_not_change_the_clip(read_csv, layout, respell):
    assert_matches(read_csv(respell(format_csv(layout(frame=FRAMES, time=FRAMES / 25)))))


@pytest.mark.parametrize(
    "clock",
    [
        {"time": FRAMES * 40},
        {"clock_microseconds_utc": FRAMES * 40_000 + 17 * 10**14},
        {"timestamps": FRAMES * 40 + 1_700_000_000_000},
        {"ts": FRAMES * 40_000_000 + 1_700_000_000 * 10**9},
        {"Time (s)": FRAMES / 25 + 1.7e9, "Frame #": FRAMES + 1},
        {"time": [f"0:00:{t / 25:05.2f}" for t in FRAMES]},
        {"time": [f"01/05/2024 12:00:{t / 25:05.2f}" for t in FRAMES]},
        {"time": np.datetime64("2024-05-01T23:59:59.800") + FRAMES * np.timedelta64(40, "ms")},
    ],
)
def test_times_give_the_rate(read_csv, clock):
    assert_matches(read_csv(make_wide(**clock)))
    assert_matches(read_csv(make_wide(**clock), 24))


def test_times_without_a_unit_never_override_fps(read_csv):
    assert_matches(read_csv(make_wide(t=FRAMES * 5), 6), fps=6)
    with pytest.raises(InputError, match="'t' suggests 100 fps, but --fps is 3"):
        read_csv(make_wide(t=FRAMES * 10), 3)
    clip = read_csv(make_wide(time_ms=FRAMES * 5), 6)
    assert clip.fps == 200 and "not only from --fps" in clip.notes[0]


@pytest.mark.parametrize("name", ["visibility", "score", "conf", "likelihood"])
def test_visibility_has_several_names_and_is_clipped(read_csv, name):
    clip = read_csv(f"nose_x,nose_y,nose_{name}\n.1,.2,.1\n.1,.2,1.15\n", 25)
    np.testing.assert_allclose(clip.visibility, [[0.1], [1]])


def test_hidden_points_stay_nan_and_untracked_ones_are_named(read_csv):
    points = POINTS.copy()
    points[:6, 7] = points[6:, 8] = points[:, 15] = 0
    clip = read_csv(make_wide(points, [0, 7, 8, 15]), 25)
    assert clip.joints == ("nose", "left_ear", "right_ear")
    assert np.array_equal(np.isnan(clip.pose[..., 0]), points[:, [0, 7, 8], 0] == 0)
    assert "left_wrist" in clip.notes[0]


def test_fps_serves_where_times_give_no_rate(read_csv):
    assert_matches(read_csv(make_wide(timestamp=FRAMES // 5 + 1_700_000_000), 25))
    assert_matches(read_csv(make_wide(frame=FRAMES, time=FRAMES * 40 * (FRAMES < 10)), 25))
    assert_matches(read_csv(make_wide(frame=FRAMES * 2 + 10**12), 50))


def test_rounded_milliseconds_give_the_true_rate(read_csv):
    clip = read_csv(
        [["time_ms", "x0", "y0"], *([round(t * 1000 / 29.98), 0.4, 0.5] for t in range(1, 400))]
    )
    assert (len(clip), clip.fps) == (399, pytest.approx(29.98, abs=0.002))


def test_uneven_times_are_interpolated_and_marked_but_pauses_are_gaps(read_csv):
    steps = np.random.default_rng(1).uniform(0.02, 0.06, 100)
    steps[0], steps[50] = 0, 1
    times = steps.cumsum()
    clip = read_csv([["time", "x0", "y0"], *([1.7e9 + t, 0.1 + t / 10, 0.5] for t in times)])
    shown = (clip.pose[:, 0, 0] - 0.1) * 10  # the moment that each frame shows
    assert 23 < clip.fps < 27 and np.isnan(shown).sum() == pytest.approx(clip.fps, abs=1)
    np.testing.assert_allclose(np.diff(shown)[~np.isnan(np.diff(shown))], 1 / clip.fps, rtol=0.1)
    recorded = np.abs(shown[:, None] - times).min(axis=1) < 1e-5
    assert recorded.sum() >= 5
    np.testing.assert_array_equal(clip.interpolated[:, 0], ~recorded & ~np.isnan(shown))


def test_lost_rows_that_stop_early_or_zero_their_clock(read_csv):
    rows = make_wide(frame=FRAMES, time=FRAMES / 25)
    rows[1], rows[4], rows[6] = [0, 0], [0] * 14, [""] * 14
    assert_matches(read_csv(rows), lost=[0, 3, 5])
    rows = make_wide()
    rows[4] = [""] * 12
    assert_matches(read_csv(rows, 25), lost=[3])


@pytest.mark.parametrize("layout", [make_wide, make_long])
@pytest.mark.parametrize("scale", [1, 100])
def test_emotions_by_name_in_one_order(read_csv, layout, scale):
    share = FRAMES / 20
    columns = {"Neutral": (0.9 - share) * scale, "emotion": ["sad"] * 12, "p_happy": share * scale}
    clip = read_csv(layout(**columns, angry=np.full(12, 0.1 * scale)), 25)
    np.testing.assert_allclose(clip.affect, np.c_[np.full(12, 0.1), share, 0.9 - share], atol=1e-6)
    assert clip.channel_names["affect"] == ("anger", "happiness", "neutral")


def test_close_up_talker_is_image_coordinates(read_csv):
    points = POINTS.copy()
    points[:, 13:, :2] += [-0.8, 4]  # beside and far below the image
    np.testing.assert_allclose(
        read_csv(make_wide(points, ALL), 25).pose, points[..., :2], atol=1e-6
    )


GOOD = format_csv(make_wide(frame=FRAMES))
BAD = [
    ("", "empty"),
    ("x0,y0\n", "no rows"),
    ("x0,y0\n0,0\n,\n", "no frame holds a landmark"),
    ("0.1,0.2\n0.3,0.4\n", "no header"),
    ("x\x000\0", "UTF-8"),
    (GOOD.replace("\n10,", "\nten,"), "line 12: 'frame' holds 'ten'"),
    (GOOD[:-20], "line 13: has .* cells for"),
    (GOOD + "1", "line 14: has .* cells for"),
    ("frame,landmark,x,y\n1,0,.1,.2,11,.3,.4\n", "7 cells for 4 column names"),
    ("x0,y0\n.1,.2\n\n.1,inf\n", "'y0' holds an infinite"),
    ("x0;y0\n4.910.227;0,2\n", "line 2: 'x0' holds '4.910.227'"),
    ('x0,y0,note\n.1,.2,"up\n.3,.4,down\n', "stray quote"),
    ("x0,y0,x11\n.1,.2,.3\n", "lacks x or y of landmark left_shoulder"),
    ("x0,y0,x0,y0\n.1,.2,.3,.4\n", "'x0' repeats a landmark"),
    ("p0_nose_x,p0_nose_y,p1_nose_x,p1_nose_y\n.1,.2,.3,.4\n", "one person"),
    ("a_nose_x,a_nose_y,b_nose_x,b_nose_y\n.1,.2,.3,.4\n", "two sets"),
    ("face_x0,face_y0\n.1,.2\n", "no body landmarks"),
    ("world_x0,world_y0\n.1,.2\n", "has no z"),
    ("x0,y0,v0\n.1,.2,99\n", "visibility reaches 99"),
    ("x0,y0,sad,sadness\n.1,.2,.3,.4\n", "two columns hold sadness"),
    (make_wide(joints=range(21), style=STYLES[0]), "a hand"),
    (make_wide(joints=range(1, 30, 2), style=STYLES[0]), "from 0 or from 1"),
    (
        make_wide(np.tile(POINTS * [1, 1, 1, 0], (1, 2, 1)), range(54), STYLES[0]),
        "not a layout's 33.*--layout",
    ),
    (make_wide(frame=FRAMES // 2), "frame 0 occurs twice"),
    (make_long(frame=FRAMES // 2), "landmark 0 occurs twice at 0"),
    (make_wide(frame=FRAMES / 2), "frame 0.5 .* not whole"),
    (make_wide(time=FRAMES % 6 * 40), "must increase at frame 7"),
    (make_wide(time=FRAMES // 2 * 40), "must increase at frame 2"),
    (make_wide(time=["noon"] * 12), "'time' holds 'noon'"),
    (make_wide(frame=[*range(11), 10**12]), "spans over"),
    (make_wide(time=[*range(0, 440, 40), 1e300]), "spans over"),
]


@pytest.mark.parametrize(("content", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_bad_input_names_the_file_and_the_cause(read_csv, content, cause):
    with pytest.raises(InputError, match=rf"my café\.csv: .*{cause}"):
        read_csv(content, 25)


@pytest.mark.parametrize(
    "clock", [{}, {"frame": FRAMES}, {"time": FRAMES}, {"t": FRAMES * 5}, {"time": FRAMES // 5}]
)
def test_no_rate_names_the_flag(read_csv, clock):
    with pytest.raises(InputError, match="--fps"):
        read_csv(make_wide(**clock))


def test_property_any_layout_gives_the_same_clip(read_csv):
    rng = np.random.default_rng(2)
    for _ in range(30):
        joints = rng.permutation(
            [0, *rng.choice(range(1, 33), rng.integers(1, 6), replace=False)]
        ).tolist()
        lost, sentinel = (
            rng.choice(range(1, 11), 2, replace=False),
            rng.choice(["", "NaN", "None", "0.0", "-1", "drop"]),
        )
        points = POINTS.astype(object)
        points[lost] = sentinel
        clocks = [
            {"frame": FRAMES + rng.integers(2)},
            {"time": FRAMES / 25},
            {"time_ms": FRAMES * 40 + 7},
        ]
        clock = clocks[rng.integers(3)]
        if rng.random() < 0.5:
            rows = make_wide(points, joints, STYLES[rng.integers(len(STYLES))], **clock)
        else:
            rows = make_long(
                points, joints, [str, MEDIAPIPE_JOINTS.__getitem__][rng.integers(2)], **clock
            )
        order, delimiter = rng.permutation(len(rows[0])), rng.choice(list(",;\t"))
        header, body = format_csv(
            [[row[c] for c in order] for row in rows if "drop" not in row], delimiter
        ).split("\n", 1)
        body = body.replace(".", ",") if delimiter == ";" else body
        assert_matches(read_csv(f"{header}\n{body}", 25), sorted(joints), lost)


@pytest.mark.filterwarnings("error")
def test_property_damage_gives_a_small_clip_or_one_line(read_csv):
    rng = np.random.default_rng(3)
    files = [
        format_csv(layout(POINTS[:5], frame=FRAMES, time=FRAMES * 40, sad=FRAMES / 20))
        for layout in (make_wide, make_long)
    ]
    junk = ["", ",", "\n", '"', "-", ";", "e99", "9" * 12, "nan", ":", "x", "é"]
    refused = 0
    for trial in range(80):
        content = files[trial % 2]
        for at in rng.integers(len(content), size=rng.integers(1, 3)):
            content = content[:at] + rng.choice(junk) + content[at + rng.integers(4) :]
        try:
            clip = read_csv(content)
        except InputError as error:
            refused += 1
            assert "my café.csv: " in str(error) and "\n" not in str(error)
        else:
            assert len(clip) < 21_000
    assert 0 < refused < 80
