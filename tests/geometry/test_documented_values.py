import re
from pathlib import Path

import numpy as np


def test_geometry_page_states_correct_values():
    page = (Path(__file__).parents[2] / "docs/geometry.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    namespace = {}
    exec(example, namespace)
    claims = re.findall(r"^(geometry\..*)  # (.*)$", example, re.MULTILINE)
    assert len(claims) == 3
    for expression, stated_value in claims:
        np.testing.assert_allclose(eval(expression, namespace), eval(stated_value), rtol=1e-6)
