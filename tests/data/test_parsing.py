"""The limits on label files."""

import pytest

from boxwright import BoxwrightError
from boxwright.data.parsing import MAX_LABEL_FILE_BYTES, IdLookup, decode_json, read_bytes, read_xml


def test_read_bytes_refuses_a_file_over_the_limit(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as file:
        file.truncate(MAX_LABEL_FILE_BYTES + 1)
    with pytest.raises(BoxwrightError, match=r"huge\.json.*over the limit"):
        read_bytes(path)


def test_decode_json_refuses_deep_nesting(tmp_path):
    with pytest.raises(BoxwrightError, match=r"deep\.json is not valid JSON"):
        decode_json(b"[" * 1_000_000, list, tmp_path / "deep.json", "JSON")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>" + "<a>" * 1000, "deeper than 100"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "Entities"),
    ],
    ids=["nesting", "entity"],
)
def test_read_xml_refuses_deep_nesting_and_entities(tmp_path, text, message):
    path = tmp_path / "a.xml"
    path.write_text(text)
    with pytest.raises(BoxwrightError, match=message):
        read_xml(path)


def test_id_lookup_matches_numbers_with_text_and_records_unknown_ids():
    lookup = IdLookup([("0007", 0), (8, 1)])
    assert [lookup[7], lookup["8"], lookup[9]] == [0, 1, -1]
    assert lookup.unknown_ids == ["9"]
