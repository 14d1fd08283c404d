"""Recognizing the same class under the names that different datasets give it."""

import re
from collections.abc import Sequence

SYNONYM_GROUPS = (
    ("person", "people", "human", "pedestrian"),
    ("bicycle", "bike"),
    ("car", "automobile"),
    ("motorcycle", "motorbike"),
    ("airplane", "aeroplane", "plane", "aircraft"),
    ("truck", "lorry"),
    ("boat", "ship", "vessel"),
    ("traffic light", "traffic signal"),
    ("fire hydrant", "hydrant"),
    ("cow", "cattle"),
    ("backpack", "rucksack"),
    ("handbag", "purse"),
    ("suitcase", "luggage"),
    ("sports ball", "ball"),
    ("cup", "mug"),
    ("donut", "doughnut"),
    ("couch", "sofa"),
    ("potted plant", "houseplant"),
    ("dining table", "table"),
    ("tv", "tv monitor", "television", "monitor"),
    ("remote", "remote control"),
    ("cell phone", "mobile phone", "smartphone", "phone"),
    ("refrigerator", "fridge"),
    ("hair drier", "hair dryer"),
)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


_CANONICAL_NAMES = {_normalize_name(name): _normalize_name(group[0]) for group in SYNONYM_GROUPS for name in group}


def find_equivalent_class(name: str, candidate_names: Sequence[str]) -> str | None:
    """Return the candidate that equals `name`, or else one that differs only in case, separators, plural or synonym."""
    if name in candidate_names:
        return name
    keys = _list_keys(name)
    return next((candidate for candidate in candidate_names if keys & _list_keys(candidate)), None)


def _list_keys(name: str) -> set[str]:
    normalized_name = _normalize_name(name)
    forms = {normalized_name, normalized_name.removesuffix("s"), re.sub(r"(?<=[sxh])es$", "", normalized_name)}
    return {_CANONICAL_NAMES.get(form, form) for form in forms}
