"""Assignment of image groups to a held-out split or to folds, so that each part has its share of every class.

Groups are visited in the order of a hash of their names, so the result depends on no seed and on no file order.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

type ClassesByGroup = Mapping[str, Collection[int]]  # the distinct labels in each group's images

HELD_OUT_FRACTION = 0.15
# Bounds on the held-out fraction of the groups that contain a class.
MIN_CLASS_FRACTION = 0.1
MAX_CLASS_FRACTION = 0.25
MIN_REPRESENTED_GROUP_COUNT = 3  # A class in at least this many groups has one of them held out.


def select_held_out_groups(classes_by_group: ClassesByGroup, excluded_groups: Collection[str]) -> set[str]:
    """Select the groups whose hash is below `HELD_OUT_FRACTION`, adjusted to keep each class within its bounds.

    Adding images therefore reassigns other groups only where a bound applies. A class is never held out entirely,
    unless no group could be held out otherwise.
    """
    candidates = _sort_candidates(classes_by_group, excluded_groups)
    group_counts = _count_groups_per_class(classes_by_group)
    max_counts = {label: min(math.ceil(MAX_CLASS_FRACTION * count), count - 1) for label, count in group_counts.items()}
    candidates_by_class = defaultdict(list)
    for name in candidates:
        for label in classes_by_group[name]:
            candidates_by_class[label].append(name)

    selected_groups: set[str] = set()
    selected_counts: Counter[int] = Counter()

    def select_if_within_bounds(name: str) -> None:
        labels = classes_by_group[name]
        if name not in selected_groups and all(selected_counts[label] < max_counts[label] for label in labels):
            selected_groups.add(name)
            selected_counts.update(labels)

    for label in sorted(group_counts, key=lambda label: (group_counts[label], label)):
        if group_counts[label] < MIN_REPRESENTED_GROUP_COUNT:
            continue
        min_count = max(int(MIN_CLASS_FRACTION * group_counts[label]), 1)
        for name in candidates_by_class[label]:
            if selected_counts[label] < min_count:
                select_if_within_bounds(name)
    for name in candidates:
        if not selected_groups or _hash_to_unit_interval(name) < HELD_OUT_FRACTION:
            select_if_within_bounds(name)

    if 0 < len(selected_groups) < len(classes_by_group):
        return selected_groups
    return set(candidates[:1]) if len(classes_by_group) > 1 else set()


def assign_folds(classes_by_group: ClassesByGroup, excluded_groups: Collection[str], fold_count: int) -> dict[str, int]:
    """Return each group's fold index. Groups with rare classes go first, to the fold with the least of those classes.

    `excluded_groups` are in no fold.
    """
    group_counts = _count_groups_per_class(classes_by_group)
    candidates = _sort_candidates(classes_by_group, excluded_groups)
    candidates.sort(key=lambda name: min((group_counts[label] for label in classes_by_group[name]), default=math.inf))
    class_counts: list[Counter[int]] = [Counter() for _ in range(fold_count)]
    fold_sizes = [0] * fold_count
    fold_indices = {}
    for name in candidates:
        labels = sorted(classes_by_group[name], key=lambda label: (group_counts[label], label))
        costs = [
            ([counts[label] for label in labels], size) for counts, size in zip(class_counts, fold_sizes, strict=True)
        ]
        fold_index = costs.index(min(costs))
        fold_indices[name] = fold_index
        class_counts[fold_index].update(labels)
        fold_sizes[fold_index] += 1
    return fold_indices


def _count_groups_per_class(classes_by_group: ClassesByGroup) -> Counter[int]:
    return Counter(label for labels in classes_by_group.values() for label in labels)


def _sort_candidates(classes_by_group: ClassesByGroup, excluded_groups: Collection[str]) -> list[str]:
    return sorted((name for name in classes_by_group if name not in excluded_groups), key=_hash_to_unit_interval)


def _hash_to_unit_interval(name: str) -> float:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:4]) / 2**32
