"""From a source's label table to a card's classes."""

from collections import Counter
from collections.abc import Mapping

from boxwright.data.dataset import ObjectClass


def create_classes(names_by_id: Mapping[int, str]) -> tuple[ObjectClass, ...]:
    """Return the classes in order of id. Classes are matched by name, so a repeated name gets its id appended."""
    name_counts = Counter(names_by_id.values())
    return tuple(
        ObjectClass(name if name_counts[name] == 1 else f"{name} ({class_id})", class_id)
        for class_id, name in sorted(names_by_id.items())
    )
