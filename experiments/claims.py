"""What each table asks: its rows, and its claims as comparisons between rows.

All are fixed before any result is seen. A comparison is a gain: the per cent of the control's
metric that the method saves. The published gains come from other data, so only their direction and
their relative size can be compared with ours.
"""

from typing import Any, NamedTuple

from torch import Tensor

from diffusion import GazeMoDiff
from support.forecasters import Sampling

SMALL_COST = -5  # per cent: "costs little" and "matches" mean a gain above this
GATE_CLOSES = 25  # per cent: half of the smallest drop in the affect paper's Table 2

# The papers' classes and losses, sized for a laptop. Muon needs far fewer steps than their Adam.
LAPTOP = dict(recipe="paper", size="small", optimiser="muon", lr=5e-3, folds=3, val_fraction=0)
FLAGS = {
    "affect": LAPTOP | dict(steps=400),
    "gaze": LAPTOP | dict(steps=600, sample_steps=10, test_windows=100),
}


class Row(NamedTuple):
    """One row of a table. Rows that agree in the first four fields share their trained runs."""

    model: str
    cue: str  # as train.py's --cue, or planted:KEY; empty for a baseline
    horizon: int
    dct_coefficients: int | None = None
    variant: str = ""  # the rest of its label
    test_cue: str | None = None
    sampling: Sampling = Sampling()
    model_class: type | None = None  # a subclass into which the weights are loaded

    @property
    def label(self) -> str:
        cue = "no cue" if self.cue == "none" else self.cue.replace(":", " ")
        return ", ".join(filter(None, [self.model, cue, self.variant]))


class Contrast(NamedTuple):
    """It holds if the whole interval of the gain is above `threshold`, and fails if it is below."""

    method: Row
    control: Row
    metric: str
    published: float | None = None  # the gain, in per cent
    threshold: float = 0


type Claims = dict[str, list[Contrast]]  # a claim holds if all its contrasts do


def design_table(
    real: Row, metric: str, is_affect: bool, has_head: bool, has_plant: bool
) -> tuple[Claims, list[Row]]:
    """Return the claims of `affect` or `gaze` at one horizon, and the rows that they do not need.

    Against no cue: is the cue worth recording? Against a shuffled one: does the gain come from its
    content, or from a larger network?
    """
    key = real.cue
    suffix = f", {real.horizon} frames"
    no_cue, head, shuffled, random, planted = (
        real._replace(cue=cue)
        for cue in ("none", "head", f"shuffled:{key}", f"random:{key}", f"planted:{key}")
    )
    other_rows = [no_cue._replace(model="humanmac")] * (real.model == "gazemodiff")
    if is_affect:
        no_cue = no_cue._replace(model="pose")
        other_rows = [real._replace(model="concat"), random, *map(swap_cue, (shuffled, random))]
    claims = {key + suffix: [Contrast(real, row, metric) for row in (no_cue, shuffled)]}
    if has_head and key == "gaze":
        claims["head direction" + suffix] = [Contrast(head, no_cue, metric)]
        claims["eyes beyond the head" + suffix] = [Contrast(real, head, metric)]
    if has_plant:
        claims["a cue made from the future" + suffix] = [Contrast(planted, no_cue, metric)]
    return claims, other_rows


def swap_cue(row: Row) -> Row:
    """Train on the real cue, and meet the corrupted one of `row` at test time."""
    control, _, key = row.cue.partition(":")
    return row._replace(cue=key, variant=f"{control} at test time", test_cue=row.cue)


def list_affect_claims() -> Claims:
    """The published gains follow from the paper's Tables 1 and 2."""
    gat = Row("gat", "affect", 30)  # MPJPE 0.0725
    pose = Row("pose", "none", 30)  # 0.0730
    concat = Row("concat", "affect", 30)  # 0.0910
    shuffled = Row("gat", "shuffled:affect", 30)  # 0.0789
    random = Row("gat", "random:affect", 30)  # 0.0786, and a gate of 0.0342 against 0.1181
    # 0.0957, 0.0873 and 0.0929
    gat_90, pose_90, concat_90 = (row._replace(horizon=90) for row in (gat, pose, concat))
    return {
        "Concatenation is worse than the pose alone": [Contrast(pose, concat, "mpjpe", 19.8)],
        "The gate beats both at 30 frames": [
            Contrast(gat, pose, "mpjpe", 0.7),
            Contrast(gat, concat, "mpjpe", 20.3),
        ],
        "The pose alone wins at 90 frames": [
            Contrast(pose_90, gat_90, "mpjpe", 8.8),
            Contrast(pose_90, concat_90, "mpjpe", 6.0),
        ],
        "Real affect beats shuffled and random": [
            Contrast(gat, shuffled, "mpjpe", 8.1),
            Contrast(gat, random, "mpjpe", 7.8),
        ],
    } | {  # the paper does not say which of the two protocols it used
        f"The gate closes on random affect, {protocol}": [
            Contrast(row, gat, "gate_mean", 71.0, GATE_CLOSES)
        ]
        for protocol, row in (("retrained", random), ("swapped in", swap_cue(random)))
    }


class UnmaskedGazeMoDiff(GazeMoDiff):
    """Eq. 8 with M = 0: the past enters through the condition alone."""

    def denoise(self, y: Tensor, known: Tensor, M: Tensor, *rest: Any) -> Any:  # type: ignore[override]
        return super().denoise(y, known, 0 * M, *rest)


def list_gaze_claims() -> Claims:
    """The published gains are those on MoGaze, in the best of 50 samples. We draw 20."""
    gaze = Row("gazemodiff", "gaze", 60, sampling=Sampling(20))  # ADE 0.638, FDE 0.939
    no_cue = gaze._replace(cue="none")  # 0.664, 0.982
    humanmac = no_cue._replace(model="humanmac")  # 0.732, 1.089
    unmasked = gaze._replace(variant="no mask", model_class=UnmaskedGazeMoDiff)
    dct_5, dct_20 = (gaze._replace(dct_coefficients=L, variant=f"L = {L}") for L in (5, 20))
    # Alg. 2 with all 1,500 timesteps would take longer than the rest of the table.
    ddpm = gaze._replace(variant="DDPM in 100 steps", sampling=Sampling(20, 100, eta=1))
    return {
        "Gaze lowers ADE and FDE": [
            Contrast(gaze, no_cue, "ade", 3.9),
            Contrast(gaze, no_cue, "fde", 4.4),
        ],
        "GazeMoDiff beats HumanMAC": [
            Contrast(gaze, humanmac, "ade", 12.8),
            Contrast(gaze, humanmac, "fde", 13.8),
        ],
        "Masked completion helps": [Contrast(gaze, unmasked, "energy")],
        "Truncating the DCT costs little": [
            Contrast(row, dct_20, "energy", threshold=SMALL_COST) for row in (gaze, dct_5)
        ],
        "DDIM with few steps matches DDPM": [Contrast(gaze, ddpm, "energy", threshold=SMALL_COST)],
    }
