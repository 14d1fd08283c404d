import pytest

from boxwright import BoxwrightError
from boxwright.images.discovery import find_images


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()


def test_find_images_sorts_and_skips_hidden_files(tmp_path):
    create_files(tmp_path, ["b/z.JPG", "a.png", "._a.png", "__MACOSX/c.jpg", "notes.txt", "b/a.HEIC"])
    assert find_images([tmp_path]) == [tmp_path / name for name in ("a.png", "b/a.HEIC", "b/z.JPG")]


def test_find_images_counts_unsupported_images(tmp_path, caplog):
    create_files(tmp_path, ["a.png", "b.CR2", "c.dcm", "notes.txt"])
    find_images([tmp_path])
    assert "Skipped 2 image file(s)" in caplog.text
    assert "b.CR2, c.dcm" in caplog.text


def test_find_images_rejects_directory_without_images(tmp_path):
    with pytest.raises(BoxwrightError, match="contains no images"):
        find_images([tmp_path])
