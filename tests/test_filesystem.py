import json
from pathlib import Path

import pytest

from boxwright import BoxwrightError
from boxwright.filesystem import create_directory_atomically, escape_surrogates
from support.output_files import LATIN_1_STEM


def test_create_directory_atomically_fills_working_directory_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with create_directory_atomically(Path()) as staging_directory:
        (staging_directory / "a.txt").touch()
    assert list(Path().iterdir()) == [Path("a.txt")]


@pytest.mark.parametrize("name", [".", "new"])
def test_create_directory_atomically_cleans_up_after_interruption(tmp_path, name):
    with pytest.raises(KeyboardInterrupt), create_directory_atomically(tmp_path / name) as staging_directory:
        (staging_directory / "a.txt").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_create_directory_atomically_keeps_file_created_meanwhile(tmp_path):
    with pytest.raises(BoxwrightError, match=r"contains a\.txt"), create_directory_atomically(tmp_path) as staging:
        (staging / "a.txt").write_text("output")
        (tmp_path / "a.txt").write_text("user")
    assert (tmp_path / "a.txt").read_text() == "user"


def test_escape_surrogates_round_trips_through_json():
    encoded = escape_surrogates(json.dumps(LATIN_1_STEM, ensure_ascii=False)).encode()
    assert json.loads(encoded) == LATIN_1_STEM
