import unicodedata

import pytest

from boxwright import BoxwrightError, read_dataset
from boxwright.data.file_index import FileIndex
from support.label_files import build_voc_xml, get_objects_by_image, get_problem_codes, write_files

BOX_ROW = "0 .5 .5 .2 .2"
CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax"
RECTANGLE = {"label": "dog", "points": [[10, 10], [30, 30]], "shape_type": "rectangle"}
PER_IMAGE_LABELS = {".txt": BOX_ROW, ".xml": build_voc_xml((1, 1, 9, 9)), ".json": {"shapes": [RECTANGLE]}}


def list_labeled_images(directory):
    samples = read_dataset(directory).samples
    return {sample.path.relative_to(directory).as_posix() for sample in samples if sample.path.exists()}


@pytest.mark.parametrize("suffix", PER_IMAGE_LABELS)
@pytest.mark.parametrize(
    ("orphan_label", "unrelated_image", "label", "image"),
    [
        ("labels/dogs/1", "images/empty/1.png", "labels/dogs/2", "images/dogs/2.png"),
        ("labels/dogs/1", "images/1.png", "labels/dogs/2", "images/dogs/2.png"),
        ("labels/dogs/1", "images/cats/1.png", "labels/cats/2", "images/cats/2.png"),
        ("valid/labels/1", "train/images/1.png", "valid/labels/2", "valid/images/2.png"),
        ("monday/1", "tuesday/1.png", "monday/2", "monday/2.png"),
        ("labels/1", "negatives/1.png", "labels/2", "images/2.png"),
        ("Annotations/1", "SegmentationClass/1.png", "Annotations/2", "JPEGImages/2.png"),
    ],
)
def test_label_of_missing_image_matches_no_other_image(tmp_path, suffix, orphan_label, unrelated_image, label, image):
    content = PER_IMAGE_LABELS[suffix]
    write_files(tmp_path, {orphan_label + suffix: content, label + suffix: content, unrelated_image: None, image: None})
    assert list_labeled_images(tmp_path) == {image}
    assert get_problem_codes(read_dataset(tmp_path)).count("label-without-image") == 1


def build_documents(references, box_size=9):
    """Return one document per format, each with a box on every reference."""
    bbox = [0, 0, box_size, box_size]
    coco = {
        "images": [{"id": n, "file_name": name, "width": 100, "height": 100} for n, name in enumerate(references)],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": bbox} for n in range(len(references))],
    }
    box = f'<box label="dog" xtl="0" ytl="0" xbr="{box_size}" ybr="{box_size}"/>'
    images = "".join(f'<image name="{name}" width="100" height="100">{box}</image>' for name in references)
    rows = [f"{name},dog,0,0,{box_size},{box_size}" for name in references]
    return {".json": coco, ".xml": f"<annotations>{images}</annotations>", ".csv": "\n".join([CSV_HEADER, *rows])}


@pytest.mark.parametrize("suffix", [".json", ".xml", ".csv"])
@pytest.mark.parametrize(
    ("document", "references", "unrelated_image", "image"),
    [
        ("labels", ["dogs/1.png", "dogs/2.png"], "images/empty/1.png", "images/dogs/2.png"),
        ("annotations/val", ["1.png", "2.png"], "train2017/1.png", "val2017/2.png"),
        ("monday/labels", ["1.png", "2.png"], "tuesday/1.png", "monday/2.png"),
    ],
)
def test_reference_to_missing_image_matches_no_other_image(
    tmp_path, suffix, document, references, unrelated_image, image
):
    write_files(tmp_path, {document + suffix: build_documents(references)[suffix], unrelated_image: None, image: None})
    assert list_labeled_images(tmp_path) == {image}


@pytest.mark.parametrize("suffix", [".json", ".xml", ".csv"])
def test_split_without_images_matches_no_training_image(tmp_path, suffix):
    files = {
        "train/1.png": None,
        f"train{suffix}": build_documents(["1.png"])[suffix],
        f"val{suffix}": build_documents(["1.png"], box_size=20)[suffix],
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert [sample.path.exists() for sample in dataset.samples] == [True, False]


def test_resolve_image_paths_gives_image_to_closest_reference(tmp_path):
    index = FileIndex(write_files(tmp_path, {"cats/1.png": None}))
    paths = index.resolve_image_paths(["dogs/1.png", "cats/1.png", "cats/1.jpg"], tmp_path / "labels.json")
    assert paths == [tmp_path / "dogs/1.png", tmp_path / "cats/1.png", tmp_path / "cats/1.jpg"]


@pytest.mark.parametrize(
    ("label", "image"),
    [
        ("labels/a", "images/dogs/a.png"),
        ("labels/train/a", "images/a.png"),
        ("reviewer1/a", "batch7/a.png"),
        ("labels/valid/a", "val2017/a.png"),
    ],
)
def test_label_matches_image_in_differently_named_directory(tmp_path, label, image):
    assert list_labeled_images(write_files(tmp_path, {f"{label}.txt": BOX_ROW, image: None})) == {image}


def test_preview_beside_labels_does_not_displace_images(tmp_path):
    files = {"out/a.txt": BOX_ROW, "out/preview.png": None, "batch/a.png": None, "batch/b.png": None}
    assert list_labeled_images(write_files(tmp_path, files)) == {"batch/a.png"}


def test_unique_stems_match_across_split_directories(tmp_path):
    files = {f"train/photo{number}.png": (8, 8) for number in range(20)} | {"val/other.png": (8, 8)}
    files["val.json"] = build_documents(["photo3.png", "other.png"])[".json"]
    assert list_labeled_images(write_files(tmp_path, files)) == {"train/photo3.png", "val/other.png"}


def test_equal_stems_match_by_directory(tmp_path):
    files = {f"images/video{number}/1.png": (8, 8) for number in range(12)}
    files |= {f"labels/video{number}/1.txt": BOX_ROW for number in range(12)}
    samples = read_dataset(write_files(tmp_path, files)).samples
    assert [sample.path.parent.name for sample in samples] == [sample.label_path.parent.name for sample in samples]
    assert len(samples) == 12


def test_ambiguous_match_is_refused(tmp_path):
    with pytest.raises(BoxwrightError, match=r"could mean .*a\.jpg.*a\.png"):
        read_dataset(write_files(tmp_path, {"a.jpg": None, "a.png": None, "a.txt": ""}))


def test_stale_file_name_does_not_match_image_with_own_labels(tmp_path):
    stale_xml = build_voc_xml((1, 1, 9, 9)).replace("<size>", "<filename>b.jpg</filename><size>")
    dataset = read_dataset(write_files(tmp_path, {"a.xml": stale_xml, "b.xml": build_voc_xml(), "b.jpg": None}))
    assert get_objects_by_image(dataset) == {"b.jpg": []}


def test_decomposed_file_name_matches_composed_reference(tmp_path):
    stored_name = unicodedata.normalize("NFD", "고양이 1.jpg")
    files = {stored_name: None, "labels.csv": f"{CSV_HEADER}\n고양이 1.jpg,{stored_name[:-6]},1,2,3,4"}
    files |= dict.fromkeys([".DS_Store", "._labels.csv", "__MACOSX/labels.csv"], "metadata")
    assert get_objects_by_image(read_dataset(write_files(tmp_path, files))) == {stored_name: [("고양이", [1, 2, 3, 4])]}
