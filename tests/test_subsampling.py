import pytest

from boxwright.subsampling import subsample_evenly


@pytest.mark.parametrize(("length", "expected"), [(0, []), (2, [0, 1]), (10, [0, 3, 6])])
def test_subsample_evenly_uses_constant_stride(length, expected):
    assert subsample_evenly(range(length), 3) == expected
