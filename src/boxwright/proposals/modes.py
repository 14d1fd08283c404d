"""The diversification strategies of selective search. This module does not import Numba."""

from typing import Literal, NamedTuple

type SearchMode = Literal["single", "fine", "fast", "quality"]
type SimilarityTerms = tuple[bool, bool, bool, bool]  # whether color, texture, size and fill are used

MAX_SEARCH_SIZE = 500  # of the long side in pixels, which bounds time and memory for large images
MAX_PROPOSALS = 10_000

ALL_TERMS = (True, True, True, True)
WITHOUT_COLOR = (False, True, True, True)
FILL_ONLY = (False, False, False, True)
SIZE_ONLY = (False, False, True, False)


class SearchConfig(NamedTuple):
    """One hierarchy is built for each combination of the three fields."""

    color_spaces: tuple[str, ...]
    scale_parameters: tuple[int, ...]  # Felzenszwalb's k; a larger value gives larger initial regions
    similarity_terms: tuple[SimilarityTerms, ...]


MODES = {
    "single": SearchConfig(("hsv",), (100,), (ALL_TERMS,)),
    "fine": SearchConfig(("hsv", "lab", "rgi"), (100, 300), (ALL_TERMS, WITHOUT_COLOR)),
    "fast": SearchConfig(("hsv", "lab", "rgi"), (150, 300, 500), (ALL_TERMS, WITHOUT_COLOR)),
    "quality": SearchConfig(
        ("hsv", "lab", "rgi", "hue", "intensity"), (50, 100, 150, 300), (ALL_TERMS, WITHOUT_COLOR, FILL_ONLY, SIZE_ONLY)
    ),
}
