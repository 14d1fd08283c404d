import json
from pathlib import Path

import pytest

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved" / "format-1"


@pytest.fixture(scope="session")
def released_interface():
    return json.loads((SAVED_DIRECTORY / "interface.json").read_text())
