"""Formats that are not read are refused by name."""

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import write_files


@pytest.mark.parametrize(
    ("name", "content", "expected_format"),
    [
        ("default.json", {"categories": {"label": {"labels": []}}, "items": [{"annotations": []}]}, "Datumaro"),
        ("panoptic.json", {"images": [], "categories": [], "annotations": [{"segments_info": []}]}, "COCO panoptic"),
        ("captions.json", {"images": [], "annotations": [{"image_id": 1, "caption": "A cat."}]}, "COCO captions"),
        ("results.json", [{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}], "COCO results"),
        ("export.json", [{"image": "a.jpg", "label": [{"rectanglelabels": ["cat"]}], "annotation_id": 1}], "JSON-MIN"),
        ("export.csv", "annotation_id,annotator,image,label,lead_time\n1,1,a.jpg,[],2.5", "Label Studio CSV"),
        ("annotations.json", [{"version": 0, "tags": [], "shapes": [], "tracks": []}], "CVAT task backup"),
        ("via.json", {"project": {"data_format_version": "3.1.1", "vid_list": []}}, "VIA 3"),
        ("a.jpg.json", {"size": {}, "objects": [{"classTitle": "cat"}]}, "Supervisely"),
        ("a-asset.json", {"asset": {"name": "a.jpg"}, "regions": []}, "VoTT"),
        ("a.json", {"schema_ref": "", "item": {}, "annotations": []}, "Darwin"),
        ("det.json", [{"name": "a.jpg", "labels": [{"box2d": {}}]}], "BDD100K"),
        ("output.manifest", {"source-ref": "s3://bucket/a.jpg"}, "SageMaker"),
        ("train.tfrecord", "", "TFRecord"),
        ("labels.xlsx", "", "Excel"),
        ("a.xml", "<Annotations><Annotation><Regions></Regions></Annotation></Annotations>", "Aperio"),
        ("faces.xml", "<dataset><images><image file='a.jpg'/></images></dataset>", "dlib"),
        ("labels/a.txt", "gsd:0.1\n10 20 30 20 30 40 10 40 small-vehicle 0\n", "DOTA"),
        ("annotations/a.txt", "684,8,273,116,0,0,0,0\n", "VisDrone"),
        ("gt/gt.txt", "1,1,399,182,121,229,1,-1,-1,-1\n", "MOTChallenge"),
    ],
)
def test_read_dataset_names_an_unsupported_format(tmp_path, name, content, expected_format):
    with pytest.raises(BoxwrightError, match=f"{expected_format}.*a format that is not read"):
        read_dataset(write_files(tmp_path, {"a.jpg": None, name: content}))
