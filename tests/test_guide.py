"""The guide's Python blocks print what their comments state, and its text quotes those numbers.

test_docs.py runs its commands and checks its links.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
GUIDE_DIRECTORY = ROOT / "docs" / "guide"
GENERATOR_COMMAND = [sys.executable, ROOT / "examples" / "generate_shapes.py"]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
DOCUMENTED_OUTPUT = re.compile(r"^print\(.*\)  # (.*)", re.M)

for_each_page = pytest.mark.parametrize("page", sorted(GUIDE_DIRECTORY.glob("*.md")), ids=lambda page: page.stem)


def find_numbers(text):
    return set(map(float, re.findall(r"\d+(?:\.\d+)?", text)))


@pytest.fixture(scope="module")
def guide_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("guide")
    subprocess.run(GENERATOR_COMMAND, cwd=directory, check=True)
    return directory


@pytest.mark.slow
@for_each_page
def test_guide_blocks_print_documented_output(page, guide_directory, monkeypatch, capsys):
    monkeypatch.chdir(guide_directory)
    code = "\n".join(PYTHON_BLOCK.findall(page.read_text("utf-8")))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == DOCUMENTED_OUTPUT.findall(code)


@for_each_page
def test_guide_text_quotes_printed_numbers(page):
    text = page.read_text("utf-8")
    printed_numbers = find_numbers(" ".join(DOCUMENTED_OUTPUT.findall(text)))
    assert printed_numbers
    assert printed_numbers - {0} <= find_numbers(PYTHON_BLOCK.sub("", text))


def test_guide_uses_every_figure():
    text = "".join(page.read_text("utf-8") for page in GUIDE_DIRECTORY.glob("*.md"))
    assert set(re.findall(r"\(figures/(.*?)\)", text)) == {path.name for path in GUIDE_DIRECTORY.glob("figures/*")}


def test_generate_shapes_refuses_existing_directory(tmp_path):
    (tmp_path / "shapes").mkdir()
    result = subprocess.run(GENERATOR_COMMAND, cwd=tmp_path, capture_output=True, text=True)
    assert "shapes already exists" in result.stderr
    assert list(tmp_path.rglob("*")) == [tmp_path / "shapes"]
