"""Near-duplicate detection: which clips show one motion, after any of the usual transformations.

A copy may be mirrored, rotated, translated, scaled, rounded, smoothed, trimmed, retimed or
root-centred. The search has two stages, and takes time in proportion to the number of frames.

1. Candidates. Whole clips, and segments of their fingerprints, get descriptors that depend on no
   axis or joint order. Locality-sensitive hashing sorts similar descriptors next to each other.
2. Confirmation. Around a candidate, one clip's poses are regressed on the other's.

A sequence is a clip's poses (T, J, C) or, if a checkpoint holds no more, its fingerprint (T, 2).

Axes: T frames, J joints, C coordinates, S segments.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy import ndarray

from sources.clip import Clip
from sources.skeleton import normalize_vectors

LAG = 10  # frames over which motion is measured; rounding would dominate that of one frame
CONTEXT = 60  # frames on each side of a segment that are compared too
MIN_OVERLAP = 40  # frames; a shorter overlap counts only if it is nearly a whole clip
# The largest residual of a copy, relative to the motion's standard deviation. Different people's
# walks in CMU leave 0.19 or more. Fewer values for each frame are weaker evidence.
POSE_TOLERANCE, FINGERPRINT_TOLERANCE, TRAJECTORY_TOLERANCE = 0.06, 0.05, 0.008


def compute_fingerprint(pose: ndarray) -> ndarray:
    """Return (T - LAG, 2): the joints' RMS displacement over LAG, and distance from the centre."""
    centroid = np.einsum("tjc->tc", pose)[:-LAG, None] / pose.shape[1]
    differences = pose[LAG:] - pose[:-LAG], pose[:-LAG] - centroid
    squares = np.stack([np.einsum("tjc,tjc->t", each, each) for each in differences], axis=1)
    return np.sqrt(squares / pose.shape[1]).astype(np.float16)


@lru_cache(256)
def get_resampling_matrix(frame_count: int) -> ndarray:
    """Return Gaussian weights (32, T) that smooth T frames and resample them to 32."""
    distance = np.linspace(0, 31, frame_count, dtype=np.float32) - np.arange(32, dtype="f")[:, None]
    weights = np.exp(-0.5 * np.minimum(distance**2, 50))
    return weights / weights.sum(axis=1, keepdims=True)


def resample_sequence(sequence: ndarray) -> ndarray:
    """Return (32, J, C) at unit norm, without a body's translation."""
    samples = np.tensordot(get_resampling_matrix(len(sequence)), np.atleast_3d(sequence), 1)
    # One or two tracked points have only their trajectory to go by.
    samples -= samples.mean(axis=int(sequence.shape[1] > 2), keepdims=True)
    return samples / (np.linalg.norm(samples) + 1e-9)


def find_neighbours(segments: ndarray, descriptors: ndarray, table_count: int) -> ndarray:
    """Pair similar segments (clip, start, stop) of different clips: (pairs, 6), the best first."""
    descriptors = normalize_vectors(descriptors.astype(np.float32))
    rng = np.random.default_rng(0)
    orders = []
    for _ in range(table_count):
        # The hash is the signs of 24 random projections. Another orders each bucket.
        projections = descriptors @ rng.standard_normal((descriptors.shape[1], 25), np.float32)
        orders.append(np.argsort((projections[:, 1:] > 0) @ 2.0 ** np.r_[4:28] + projections[:, 0]))
    order = np.concatenate(orders)
    distance = np.linalg.norm(np.diff(descriptors[order], axis=0), axis=1)
    pairs = np.flatnonzero((distance < 0.5) & (np.diff(segments[order, 0]) != 0))
    pairs = pairs[distance[pairs].argsort()][: 50 * (segments[:, 0].max(initial=0) + 1)]
    return np.c_[segments[order[pairs]], segments[order[pairs + 1]]]


def find_candidates(sequences: list[ndarray]) -> Iterable[ndarray]:
    """Yield the result of `find_neighbours` for whole clips, and for three kinds of segment."""
    radii = np.array([np.linalg.norm(resample_sequence(each)[::2], axis=2) for each in sequences])
    radii = np.sort(radii).reshape(len(radii), -1)  # (clips, 16 J)
    clips = np.array([(index, 0, len(each) or 1) for index, each in enumerate(sequences)])
    yield find_neighbours(clips, radii - radii.mean(axis=0) * 0.99, 12)

    # All the first channels, and then all the second ones, form one signal.
    fingerprints = [each if each.ndim == 2 else compute_fingerprint(each) for each in sequences]
    signal = np.concatenate(fingerprints).T.ravel().astype(float)
    smoothed = np.convolve(np.r_[0, signal], np.hanning(15))[8:-7]
    edges = np.cumsum([0, *map(len, fingerprints * 2)])
    # Segments are anchored at extrema and inflections, which a copy shares however it is trimmed.
    slope = np.diff(smoothed)
    extrema, inflections = (np.flatnonzero(np.diff(each > 0)) for each in (slope, np.diff(slope)))
    short = np.r_[extrema, inflections][:, None] + [-12, 12]  # these fit in a short overlap
    elastic = np.c_[extrema[:-7], extrema[7:]]  # these stretch with the time
    long = extrema[:, None] + [-22, 22]  # with both channels, these find a smoothed copy
    both_channels = [smoothed, np.roll(smoothed, len(signal) // 2)]
    for bounds, channels in (short, [signal]), (elastic, [signal]), (long, both_channels):
        first, last = np.searchsorted(edges, (bounds - [0, 1]).T, side="right") - 1
        bounds, owners = bounds[first == last], first[first == last]
        # A channel's descriptor is its sum in each of 12 bins, less their mean.
        times = bounds @ np.linspace([1, 0], [0, 1], 13).T  # (S, 13)
        integrals = (np.r_[0, channel.cumsum()] for channel in channels)
        sums = np.diff([np.interp(times, np.arange(len(each)), each) for each in integrals])
        sums -= sums.mean(axis=2, keepdims=True)  # (channels, S, 12)
        descriptors = np.hstack([normalize_vectors(each) for each in sums])
        segments = np.c_[owners % len(sequences), bounds - edges[owners, None]]
        yield find_neighbours(segments, descriptors, 2 * len(channels))


def compute_residual(source: ndarray, target: ndarray) -> float:
    """Regress `target` on `source`, both (32, J, C). Return the error relative to the motion."""
    points = source.reshape(-1, source.shape[2])
    # Orthogonal Procrustes: the best rotation or reflection is U V', if X' Y = U S V'.
    left, _, right = np.linalg.svd(points.T @ target.reshape(points.shape))
    mapped = source @ (left @ right)
    # A filter over five samples absorbs a delay and smoothing, and t * velocity another rate.
    taps = [mapped[shift : shift + 28] for shift in range(5)]
    design = np.reshape([*taps, np.r_[:28][:, None, None] * (taps[3] - taps[1])], (6, -1)).T
    values = target[2:-2].ravel()
    error = np.linalg.norm(values - design @ np.linalg.lstsq(design, values)[0])
    return float((error + 1e-5) / (np.linalg.norm(target - target.mean(axis=0)) + 1e-9))


def is_copy(first: ndarray, second: ndarray, candidate: list[int]) -> bool:
    """Whether two sequences agree around a candidate's segments."""
    _, start, stop, _, other_start, other_stop = candidate
    rate = (other_stop - other_start) / (stop - start)
    before = min(CONTEXT, start, other_start / rate)
    after = min(stop - start + CONTEXT, len(first) - start, (len(second) - other_start) / rate)
    if min(1, rate) * (before + after) <= min(MIN_OVERLAP, 0.8 * len(first), 0.8 * len(second)):
        return False
    parts = (
        first[round(start - before) : round(start + after)],
        second[round(other_start - rate * before) : round(other_start + rate * after)],
    )
    samples = np.array(list(map(resample_sequence, parts)))  # (2, 32, J, C)
    radii = np.linalg.norm(samples, axis=3)
    if np.linalg.norm(np.diff(np.sort(radii.mean(axis=1)), axis=0)) > 0.006:
        return False  # the bodies differ in shape, as most do
    # The smoother one is the target, as smoothing is easier to fit than its inverse.
    indices = np.square(np.diff(samples, 2, axis=1)).sum(axis=(1, 2, 3)).argsort()
    (target, source), radii = samples[indices], radii[indices]
    # Mirroring swaps left and right, so the joints are also paired by their distances from 0.
    order = np.square(radii[0, :, :, None] - radii[1, :, None]).sum(axis=0).argmin(axis=1)
    tolerance = POSE_TOLERANCE if first.shape[1] > 2 else TRAJECTORY_TOLERANCE
    tolerance = FINGERPRINT_TOLERANCE if first.ndim == 2 else tolerance
    return any(compute_residual(each, target) < tolerance for each in (source, source[:, order]))


class DisjointSets[Item: (int, str)](dict[Item, Item]):
    """Union-find. A set is represented by its least member."""

    def find_root(self, item: Item) -> Item:
        while (parent := self.get(item, item)) != item:
            self[item] = item = self.get(parent, parent)  # path halving
        return item

    def merge_items(self, items: Iterable[Item]) -> None:
        roots = sorted(map(self.find_root, items))
        self.update(dict.fromkeys(roots, roots[0]))


def group_copies(sequences: list[ndarray]) -> list[int]:
    """Return, for each sequence, the index of the first in its group of likely copies."""
    groups = DisjointSets[int]()
    for candidates in find_candidates(sequences) if sequences[1:] else ():
        rejected: set[int] = set()  # a clip's candidates are examined until one is rejected
        for candidate in candidates.tolist():
            first, second = pair = candidate[::3]
            if rejected.issuperset(pair) or groups.find_root(first) == groups.find_root(second):
                continue
            if is_copy(sequences[first], sequences[second], candidate):
                groups.merge_items(pair)
            else:
                rejected.update(pair)
    return list(map(groups.find_root, range(len(sequences))))


def find_copies(originals: list[Clip], clips: list[Clip]) -> list[Clip]:
    """Return those of `clips` that are in a group with one of `originals`."""
    groups = group_copies([clip.pose for clip in originals + clips])
    return [clip for clip, group in zip(clips, groups[len(originals) :]) if group < len(originals)]
