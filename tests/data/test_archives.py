import zipfile

import pytest

from boxwright import BoxwrightError, read_dataset
from boxwright.data.archives import extract_if_archive
from support.label_files import get_objects_by_image, write_files

CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax"
FAT_HOST_SYSTEM = 0
UNIX_HOST_SYSTEM = 3


def write_archive(path, members, host_system):
    """Write `members`, whose names are bytes, without the flag that declares UTF-8 names."""
    placeholders = {name: chr(ord("A") + index) * len(name) for index, name in enumerate(members)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            member = zipfile.ZipInfo(placeholders[name])
            member.create_system = host_system
            archive.writestr(member, content)
    content = path.read_bytes()
    for name, placeholder in placeholders.items():
        content = content.replace(placeholder.encode(), name)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("image_name", "host_system"),
    [("export\\images\\café.jpg".encode("cp437"), FAT_HOST_SYSTEM), ("export/café.jpg".encode(), UNIX_HOST_SYSTEM)],
)
def test_read_dataset_decodes_archive_names_by_host_system(tmp_path, image_name, host_system):
    members = {
        b"export\\empty_directory\\": b"",
        image_name: (write_files(tmp_path, {"a.jpg": None}) / "a.jpg").read_bytes(),
        b"export\\labels.csv": f"{CSV_HEADER}\ncafé.jpg,cat,10,20,30,40",
    }
    dataset = read_dataset(write_archive(tmp_path / "export.zip", members, host_system))
    assert get_objects_by_image(dataset) == {"café.jpg": [("cat", [10, 20, 30, 40])]}


@pytest.mark.parametrize("prefix", ["../" * 20, "..\\" * 20, ""])
def test_extract_if_archive_writes_only_into_cache(tmp_path, prefix):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr(f"{prefix}{tmp_path}/escaped", "")
    directory = extract_if_archive(tmp_path / "export.zip")
    assert len(list(directory.rglob("escaped"))) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["export.zip"]


def test_extract_if_archive_refuses_excessive_compression_ratio(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.zip", "w") as archive:
        archive.writestr("a", "")
        archive.infolist()[0].file_size = 2**31 - 2
    with pytest.raises(BoxwrightError, match="over the limit"):
        extract_if_archive(tmp_path / "large.zip")
