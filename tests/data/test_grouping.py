from pathlib import Path

import pytest

from boxwright.data.grouping import get_source_image_name


@pytest.mark.parametrize(
    "stem", ["scan_jpg.rf.86c72d61", "scan_x512_y0", "scan_0_0_512_512", "scan - Copy", "scan_r2c3"]
)
def test_get_source_image_name_removes_tool_suffix(stem):
    assert get_source_image_name(Path(f"{stem}.jpg")) == "scan"
