"""Recognizing label formats that are not read, so that the refusal can name them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from boxwright.data.parsing import read_file_prefix
from boxwright.errors import BoxwrightError

DEFAULT_REMEDY = "Export or convert it to COCO JSON, VOC XML or YOLO."
MAX_PROBED_FILES = 200


class FormatSignature(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    patterns: tuple[bytes, ...]  # regular expressions, all of which match in the file's prefix
    remedy: str = DEFAULT_REMEDY


_JSON = (".json",)
_JSON_LINES = (".json", ".jsonl", ".ndjson", ".manifest", ".odgt")
_TEXT = (".txt",)
_NUMBER = rb"-?[\d.]+"
_FULL_EXPORT = "Export the project as JSON, COCO or YOLO."
_INSTANCES = "Use the instances_*.json file, which has boxes."

SIGNATURES = (
    FormatSignature("COCO panoptic JSON", _JSON, (rb'"segments_info"\s*:',), _INSTANCES),
    FormatSignature("COCO captions JSON", _JSON, (rb'\A(?!.*"bbox")', rb'"caption"\s*:', rb'"image_id"'), _INSTANCES),
    FormatSignature(
        "COCO results JSON",
        _JSON,
        (rb"\A\[", rb'"image_id"\s*:', rb'"score"\s*:'),
        "It holds predictions; the dataset is the file with 'images' and 'categories'.",
    ),
    FormatSignature("Datumaro JSON", _JSON, (rb'"categories"\s*:\s*\{', rb'"items"\s*:|"labels"\s*:')),
    FormatSignature(
        "a CVAT task backup",
        _JSON,
        (rb"\A\[", rb'"shapes"\s*:', rb'"tags"\s*:'),
        "Export the task as 'CVAT for images'.",
    ),
    FormatSignature("Label Studio JSON-MIN", _JSON, (rb'\A\[(?!.*"from_name")', rb'"annotation_id"\s*:'), _FULL_EXPORT),
    FormatSignature("Label Studio CSV", (".csv", ".tsv"), (rb"\A[^\n]*annotation_id", rb"lead_time"), _FULL_EXPORT),
    FormatSignature("a single Label Studio task", _JSON, (rb"\A\{", rb'"from_name"\s*:'), _FULL_EXPORT),
    FormatSignature("a VIA 3 project", _JSON, (rb'"data_format_version"\s*:\s*"3', rb'"vid_list"')),
    FormatSignature("Supervisely JSON", _JSON, (rb'"classTitle"\s*:',)),
    FormatSignature("VoTT JSON", (".json", ".vott"), (rb'"assets?"\s*:\s*\{', rb'"regions"\s*:|"securityToken"')),
    FormatSignature("Labelbox JSON", _JSON_LINES, (rb'"(data_row|Labeled Data)"\s*:',)),
    FormatSignature("V7 Darwin JSON", _JSON, (rb'"(schema_ref|workview_url)"\s*:',)),
    FormatSignature("SuperAnnotate JSON", _JSON, (rb'"instances"\s*:\s*\[', rb'"metadata"\s*:', rb'"class(Id|Name)"')),
    FormatSignature("BDD100K (Scalabel) JSON", _JSON, (rb'"(box2d|poly2d)"\s*:',)),
    FormatSignature("Cityscapes JSON", _JSON, (rb'"imgHeight"\s*:', rb'"objects"\s*:')),
    FormatSignature("GeoJSON", (".json", ".geojson"), (rb'"type"\s*:\s*"Feature(Collection)?"',)),
    FormatSignature("a SageMaker Ground Truth manifest", _JSON_LINES, (rb'"source-ref"\s*:',)),
    FormatSignature("Vertex AI JSON Lines", _JSON_LINES, (rb'"imageGcsUri"\s*:',)),
    FormatSignature("CrowdHuman ODGT", _JSON_LINES, (rb'"gtboxes"\s*:',)),
    FormatSignature("Hugging Face image metadata", (".jsonl",), (rb'"file_name"\s*:', rb'"objects"\s*:')),
    FormatSignature("Edge Impulse labels", (".labels",), (rb'"boundingBoxes"\s*:',)),
    FormatSignature("TFRecord", (".tfrecord", ".tfrecords", ".record"), ()),
    FormatSignature("Parquet", (".parquet",), ()),
    FormatSignature("an Excel workbook", (".xlsx", ".xls"), (), "Save it as CSV."),
    FormatSignature("dlib imglab XML", (".xml",), (rb"<dataset>", rb"<image\s+file=")),
    FormatSignature("ASAP XML", (".xml",), (rb"<ASAP_Annotations",)),
    FormatSignature("Aperio ImageScope XML", (".xml",), (rb"<Annotations[\s>]", rb"<Regions>")),
    FormatSignature("DOTA", _TEXT, (rb"(?m)^(?:%b[ \t]+){8}[A-Za-z][\w-]*(?:[ \t]+\d)?\s*$" % _NUMBER,)),
    FormatSignature("KITTI tracking", _TEXT, (rb"\A\d+ -?\d+ [A-Za-z_]+(?: %b){14}" % _NUMBER,)),
    FormatSignature("VisDrone", _TEXT, (rb"\A(?:\d+,){4}[01],\d+,[012],[012],?\s",)),
    FormatSignature("MOTChallenge", _TEXT, (rb"\A[1-9]\d*,-?\d+(?:,%b){7,8}\s" % _NUMBER,)),
    FormatSignature("WIDER FACE", _TEXT, (rb"\A\S+\.jpg\s+\d+\s+(?:\d+ ){9}",)),
    FormatSignature("Keras YOLO", _TEXT, (rb"\A[^\n,]+\.(?:jpe?g|png) (?:\d+,){4}\d+",)),
)


def identify_unsupported_format(path: Path) -> FormatSignature | None:
    """Return the first signature that matches the file's suffix and prefix."""
    signatures = [signature for signature in SIGNATURES if path.suffix.lower() in signature.suffixes]
    if not signatures:
        return None
    prefix = read_file_prefix(path)
    for signature in signatures:
        if all(re.search(pattern, prefix, re.DOTALL) for pattern in signature.patterns):
            return signature
    return None


def refuse_unsupported_format(paths: Iterable[Path]) -> None:
    """Raise an error that names the format, if one of the first `MAX_PROBED_FILES` candidates has a known one."""
    suffixes = {suffix for signature in SIGNATURES for suffix in signature.suffixes}
    candidates = [path for path in paths if path.suffix.lower() in suffixes]
    for path in candidates[:MAX_PROBED_FILES]:
        signature = identify_unsupported_format(path)
        if signature:
            raise BoxwrightError(f"{path} is {signature.name}, a format that is not read. {signature.remedy}")
