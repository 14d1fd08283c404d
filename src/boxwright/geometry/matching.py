"""Assignment of anchors or proposals to ground-truth boxes from an overlap matrix."""

from typing import NamedTuple

from boxwright.geometry.arrays import Array, get_namespace, to_float_array


class Matches(NamedTuple):
    truth: Array  # (N,) index of the best-overlapping ground-truth box; meaningful where `positive`
    positive: Array  # (N,) bool
    negative: Array  # (N,) bool; a candidate that is neither positive nor negative is ignored


def find_best_matches(overlaps: Array) -> tuple[Array, Array]:
    """Return the maximum of (..., M) `overlaps` along the last axis, and its index. `M` may be 0.

    Where no overlap is positive, the maximum is 0 and the index is -1. Ties go to the lowest index.
    """
    xp = get_namespace(overlaps)
    no_match = xp.zeros((*overlaps.shape[:-1], 1), dtype=overlaps.dtype, device=overlaps.device)
    padded = xp.concat([no_match, overlaps], axis=-1)
    return xp.max(padded, axis=-1), xp.argmax(padded, axis=-1) - 1


def match(overlaps: Array, positive: float, negative: tuple[float, float], *, keep_best: bool = False) -> Matches:
    """Label each candidate from a (candidates, ground-truth boxes) overlap matrix.

    A candidate is positive if its best overlap is at least `positive`, and negative if it is in the half-open range
    `negative`. `keep_best` allows low-quality matches: the best candidates of every box are positive if they overlap.
    """
    overlaps = to_float_array(overlaps)
    if overlaps.shape == (0,):
        overlaps = overlaps.reshape(0, 0)
    xp = get_namespace(overlaps)
    best_overlaps, gt_indices = find_best_matches(overlaps)
    is_positive = best_overlaps >= positive
    if keep_best and overlaps.shape[0]:
        is_best_candidate = (overlaps == xp.max(overlaps, axis=0)) & (overlaps > 0)
        is_positive = is_positive | xp.any(is_best_candidate, axis=1)
    is_positive = is_positive & (best_overlaps > 0)
    is_negative = (best_overlaps >= negative[0]) & (best_overlaps < negative[1]) & ~is_positive
    return Matches(gt_indices.clip(min=0), is_positive, is_negative)
