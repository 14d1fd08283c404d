import numpy as np
import pytest
from pycocotools import mask as coco_mask

import boxwright
from boxwright.geometry import box_tree
from boxwright.metrics.summary import compute_metrics
from support.boxes import build_box_grid, build_predictions, build_sample, run_pycocotools
from support.label_files import write_files

COCO_KEYS = [
    *("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large"),
    *("AR1", "AR10", "AR100", "AR_small", "AR_medium", "AR_large"),
]
IMAGE_SIZE = 400


def build_triangle(box):
    x, y, width, height = box
    return [[x, y, x + width, y, x, y + height]]


def generate_case(seed, *, object_count=60, image_count=8, spread=200, max_copies=4, decimals=1, masks=False):
    """Return annotations and results with crowds, tied scores and, with coarse `decimals`, tied IoUs."""
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(50)[: image_count + 1].tolist()
    annotations = []
    results = []
    for annotation_id in range(1, object_count + 1):
        box = np.r_[rng.uniform(0, spread, 2), rng.uniform(6, 150, 2)].round(decimals)
        group = {"image_id": image_ids[rng.integers(image_count)], "category_id": int(rng.choice([1, 7]))}
        fields = {"id": annotation_id, "area": 0.8 * box[2] * box[3], "iscrowd": int(rng.random() < 0.05)}
        annotations.append({**group, **fields, "bbox": box.tolist(), "segmentation": build_triangle(box.tolist())})
        for _ in range(rng.integers(max_copies)):
            predicted_box = (box * rng.uniform(0.85, 1.15, 4)).round(decimals).tolist()
            shape = {"bbox": predicted_box}
            if masks:
                (rle,) = coco_mask.frPyObjects(build_triangle(predicted_box), IMAGE_SIZE, IMAGE_SIZE)
                shape = {"segmentation": {"size": rle["size"], "counts": rle["counts"].decode()}}
            results.append({**group, **shape, "score": round(rng.random(), 1)})
    images = [{"id": n, "file_name": f"{n}.jpg", "width": IMAGE_SIZE, "height": IMAGE_SIZE} for n in image_ids]
    categories = [{"id": n, "name": f"class{n}"} for n in (1, 7, 90)]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}, results


def evaluate_case(directory, document, results, **options):
    write_files(directory, {"truth.json": document, "results.json": results})
    return boxwright.evaluate(directory / "truth.json", predictions=directory / "results.json", **options)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"spread": 20, "image_count": 2, "decimals": -1},
        {"object_count": 120, "image_count": 1, "max_copies": 7},
        {"masks": True, "spread": 100},
    ],
    ids=["sparse", "tied-ious", "over-100-detections", "masks"],
)
def test_coco_metrics_match_pycocotools(tmp_path, monkeypatch, case, seed):
    monkeypatch.setattr(box_tree, "PAIR_CHUNK_SIZE", 200)
    document, results = generate_case(seed, **case)
    metrics = evaluate_case(tmp_path, document, results, masks="masks" in case)
    oracle = run_pycocotools(tmp_path / "truth.json", results, "segm" if "masks" in case else "bbox")
    actual = [-1 if metrics[key] is None else metrics[key] for key in COCO_KEYS]
    assert actual == pytest.approx(oracle.stats, abs=1e-9)
    assert metrics["classes"]["class7"]["AP"] == pytest.approx(oracle.eval["precision"][:, :, 1, 0, 2].mean(), abs=1e-9)


def test_coco_metrics_match_uncapped_pycocotools_on_crowded_images(tmp_path):
    document, results = generate_case(0, object_count=260, image_count=1)
    metrics = evaluate_case(tmp_path, document, results)
    precisions = run_pycocotools(tmp_path / "truth.json", results, max_detections=10_000).eval["precision"]
    assert metrics["AP"] == pytest.approx(precisions[:, :, :2, 0, 2].mean(), abs=1e-9)
    assert metrics["classes"]["class7"]["AP50"] == pytest.approx(precisions[0, :, 1, 0, 2].mean(), abs=1e-9)


def test_coco_metrics_match_published_value(shared_data_directory):
    directory = shared_data_directory / "metrics/cocoapi"
    metrics = boxwright.evaluate(directory, predictions=directory / "instances_val2014_fakebbox100_results.json")
    assert metrics["AP"] == pytest.approx(0.504581, abs=1e-6)


@pytest.mark.parametrize(
    ("key", "expected"), [("AP", 1), ("AP50", 1), ("AP_small", 1), ("AR_small", 1), ("AR100", 0.5)]
)
def test_coco_metric_counts_all_200_objects_unless_named_for_its_limit(key, expected):
    boxes = build_box_grid(200)
    assert compute_metrics([build_sample(boxes)], [build_predictions(boxes)], ["cell"])[key] == pytest.approx(expected)


@pytest.mark.parametrize(("object_count", "expected"), [(100, 100), (101, None)])
def test_max_detections_reports_whether_limit_applies(object_count, expected):
    metrics = compute_metrics([build_sample(build_box_grid(object_count))], [build_predictions()], ["cell"])
    assert metrics["max_detections"] == expected
