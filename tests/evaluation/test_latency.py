from hypothesis import given
from hypothesis import strategies as st

from boxwright.evaluation.latency import find_max_input_size, list_input_sizes


@given(st.integers(64, 900), st.floats(1, 100))
def test_find_max_input_size_matches_exhaustive_search(max_size, limit):
    sizes = list_input_sizes(max_size)
    expected = max((size for size in sizes if size / 10 <= limit), default=sizes[0])
    assert find_max_input_size(lambda size: size / 10, limit, sizes) == (expected, expected / 10)
