import pytest

from boxwright import BoxwrightError
from boxwright.output_directory import MANIFEST_FILE, OutputDirectory, update_file


@pytest.fixture
def path(tmp_path):
    with OutputDirectory(tmp_path / "out").lock() as directory:
        directory.write_file("nested/a.txt", b"first")
        directory.write_file("b.txt", b"first")
    return tmp_path / "out"


def test_output_directory_proof_survives_move(path):
    assert OutputDirectory(path.rename(path.with_name("moved"))).is_own_file("nested/a.txt")


@pytest.mark.parametrize("name", ["b.txt", "user.txt"])
def test_write_file_refuses_edited_or_unknown_file(path, name):
    (path / name).write_bytes(b"fir5t")
    with OutputDirectory(path).lock() as directory, pytest.raises(BoxwrightError, match=f"would replace .*{name}"):
        directory.write_file(name, b"second")
    assert (path / name).read_bytes() == b"fir5t"


def test_open_file_keeps_old_content_after_interruption(path):
    with (
        pytest.raises(KeyboardInterrupt),
        OutputDirectory(path).lock() as directory,
        directory.open_file("b.txt") as file,
    ):
        file.write(b"sec")
        raise KeyboardInterrupt
    assert (path / "b.txt").read_bytes() == b"first"
    assert not list(path.glob("*.partial"))


def test_write_file_is_proved_before_lock_is_released(path):
    with OutputDirectory(path).lock() as directory:
        directory.write_file("b.txt", b"second")
        assert OutputDirectory(path).is_own_file("b.txt")


def test_remove_files_keeps_edited_file(path):
    (path / "b.txt").write_bytes(b"edited")
    with OutputDirectory(path).lock() as directory:
        directory.remove_files(["b.txt", "nested/a.txt"])
    assert [child.name for child in path.glob("[!.]*")] == ["b.txt"]


def test_lock_recovers_from_truncated_manifest(path):
    with (path / MANIFEST_FILE).open("a") as file:
        file.write('{"name": "c.t')
    with OutputDirectory(path).lock() as directory:
        directory.write_file("c.txt", b"first")
        assert OutputDirectory(path).is_own_file("c.txt")


@pytest.mark.parametrize(("name", "is_own"), [("b.txt", True), ("user.txt", False)])
def test_update_file_preserves_ownership(path, name, is_own):
    (path / "user.txt").write_bytes(b"first")
    update_file(path / name, b"second")
    assert (path / name).read_bytes() == b"second"
    assert OutputDirectory(path).is_own_file(name) == is_own
