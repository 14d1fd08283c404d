import json
from dataclasses import replace

import pytest

import boxwright
from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.metrics.summary import compute_metrics
from boxwright.report import error_lists
from boxwright.report.evaluation_report import render_report
from support.boxes import BOX_A, BOX_B, build_box_grid, build_predictions, build_sample
from support.label_files import write_files

CLASS_NAMES = ["<b>x</b>", "=1+1</script>", "고양이"]


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """The report of a dataset in which one image lacks its labels, and another has an undetected object."""
    directory = tmp_path_factory.mktemp("report")
    labels = "0 .15 .5 .1 .2\n1 .45 .5 .1 .2\n2 .75 .5 .1 .2"
    files = {"data/classes.txt": "\n".join(CLASS_NAMES), "predictions.jsonl": ""}
    for stem, text in {"complete": labels, "extra": f"{labels}\n2 .5 .5 .9 .9", "<i>": ""}.items():
        detections = [
            {"label": name, "score": 0.9, "box": [10 + 30 * label, 40, 20 + 30 * label, 60]}
            for label, name in enumerate(CLASS_NAMES)
        ]
        files[f"data/{stem}.jpg"] = (100, 100)
        files[f"data/{stem}.txt"] = text
        files["predictions.jsonl"] += json.dumps({"image": f"{stem}.jpg", "detections": detections}) + "\n"
    write_files(directory, files)
    boxwright.evaluate(
        directory / "data", predictions=directory / "predictions.jsonl", report=directory / "report.html"
    )
    return (directory / "report.html").as_uri()


@pytest.fixture
def report_page(browser_page, report_url):
    browser_page.goto(report_url)
    return browser_page


def test_report_escapes_class_names(report_page):
    assert report_page.locator("table").first.locator("td:first-child").all_inner_texts() == CLASS_NAMES


def test_report_shows_likely_annotation_errors(report_page):
    report_page.click("button[data-section=annotation-errors]")
    assert report_page.locator("figure:visible small").all_inner_texts() == ["data/<i>.jpg"] * 3
    assert "likely annotation errors" in report_page.inner_text("#recommendations")


def test_report_gallery_filters_by_class(report_page):
    report_page.select_option("#class-filter", "고양이")
    assert report_page.locator("figure:visible b").all_inner_texts() == ["고양이"]


def render_crowded_report(directory):
    """Class a has 200 false positives of score 0.35 and a true positive. Class b has one object, detected at 0.6."""
    write_files(directory, {"north/1.jpg": (400, 400), "south/1.jpg": None})
    samples = [
        replace(build_sample(), path=directory / "north/1.jpg", size=(400, 400)),
        replace(build_sample([BOX_A, BOX_B], [0, 1]), path=directory / "south/1.jpg"),
    ]
    predictions = [
        build_predictions(build_box_grid(200), [0.35] * 200),
        build_predictions([BOX_A, BOX_B], [0.9, 0.6], [0, 1]),
    ]
    metrics = compute_metrics(samples, predictions, ["a", "b", "unused"], score_thresholds=[0.3, 0.7, 0.5])
    return render_report({**metrics, "split": "val"}, samples, predictions, None, [], "crowded")


@pytest.fixture
def crowded_page(browser_page, tmp_path):
    browser_page.set_content(render_crowded_report(tmp_path).decode())
    return browser_page


def get_matrix_texts(page):
    return [row.locator("td").all_inner_texts() for row in page.locator("#matrix tbody tr").all()]


def test_report_states_default_thresholds(crowded_page):
    assert crowded_page.inner_text("#threshold-value") == "per class"
    for selector in ("#headline", "#confusion", "#errors"):
        assert "own score threshold" in crowded_page.inner_text(selector)
    crowded_page.select_option("#class-filter", "b")
    assert "threshold of 0.70, the model detects 0%" in crowded_page.inner_text("#headline")


def test_report_slider_updates_every_panel(crowded_page):
    assert get_matrix_texts(crowded_page) == [["1", "", ""], ["", "", "1"], ["200", "", ""]]
    crowded_page.fill("#threshold", "35")
    assert "with 200 false positives" in crowded_page.inner_text("#operating-point")
    crowded_page.fill("#threshold", "36")
    assert "threshold of 0.36, the model detects 100%" in crowded_page.inner_text("#headline")
    assert get_matrix_texts(crowded_page) == [["1", "", ""], ["", "1", ""], ["", "", ""]]
    assert crowded_page.locator("#classes [data-metric=recall]").all_inner_texts() == ["1.000", "1.000", "–"]
    assert crowded_page.locator("figure:visible").count() == 0
    crowded_page.fill("#threshold", "95")
    crowded_page.click("button[data-section=false-negatives]")
    assert crowded_page.inner_text("#gallery-summary").startswith("Crops of 1 of 2.")
    crowded_page.click("#reset")
    assert crowded_page.inner_text("#gallery-summary") == "Crops of 1 of 1."


def test_report_gallery_counts_and_lists_errors_without_crops(crowded_page):
    crowded_page.select_option("#class-filter", "a")
    assert crowded_page.inner_text("#gallery-summary") == "Crops of 60 of 200. The table below them lists 140 more."
    crowded_page.click("#show-more")
    assert (
        crowded_page.locator("#error-list td:first-child").all_inner_texts()
        == [crowded_page.locator("figure:visible small").first.inner_text()] * 140
    )


def test_report_gallery_counts_errors_beyond_list_limit(browser_page, tmp_path, monkeypatch):
    monkeypatch.setattr(error_lists, "MAX_LISTED_ERRORS", 70)
    browser_page.set_content(render_crowded_report(tmp_path).decode())
    assert "lists 10 more. 130 are omitted" in browser_page.inner_text("#gallery-summary")


def test_report_gives_false_negative_its_cause_and_directory(crowded_page, tmp_path):
    crowded_page.click("button[data-section=false-negatives]")
    expected = f"b score below the threshold (0.600)\n{tmp_path.name}/south/1.jpg"
    assert crowded_page.locator("figure:visible figcaption").all_inner_texts() == [expected]


def test_report_class_table_sorts_with_undefined_values_last(crowded_page):
    for expected in (["b", "a", "unused"], ["a", "b", "unused"]):
        crowded_page.click("#classes th:has-text('Recall')")
        assert crowded_page.locator("#classes td:first-child").all_inner_texts() == expected


def test_report_crops_every_selected_error_reproducibly(tmp_path):
    content = render_crowded_report(tmp_path)
    assert content.count(b"<figure") == 61
    assert render_crowded_report(tmp_path) == content


def test_report_shows_validation_curve_and_selected_weights(browser_page):
    row = {"stage": "validation-curve", "training_stage": "head", "images": 16, "AP": 0.3, "AP50": 0.5}
    history = [{**row, "training_step": step, "epoch": step / 10, "seconds": step} for step in (10, 20, 30)]
    about = {"selected_weights": {"stage": "head", "step": 20, "epoch": 2}}
    card = ModelCard(family="yolo", classes=(), views=PreprocessConfig(64, 32), about=about)
    browser_page.set_content(render_report(None, [], [], card, history, "run").decode())
    assert browser_page.locator("#validation circle").count() == 6
    assert "not the final ones, but those of epoch 2.0" in browser_page.inner_text("#validation-summary")


def test_report_fits_phone_width(browser_page, report_url):
    browser_page.set_viewport_size({"width": 375, "height": 700})
    browser_page.goto(report_url)
    assert browser_page.evaluate("document.documentElement.scrollWidth") <= 375


def test_training_report_plots_losses_and_class_curves(browser_page, trained_run_directory):
    browser_page.goto((trained_run_directory / "report.html").as_uri())
    assert browser_page.locator("#training path").count() == 4
    assert browser_page.locator("#by-recall path").count() == 3


def test_report_recommends_tiles_for_small_objects_in_large_images(tmp_path):
    document = {
        "images": [{"id": 1, "file_name": "missing.jpg", "width": 4000, "height": 3000}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 30, 30]}],
    }
    write_files(tmp_path, {"data/labels.json": document, "results.json": []})
    boxwright.evaluate(tmp_path / "data", predictions=tmp_path / "results.json", report=tmp_path / "report.html")
    assert "<code>tile=640</code>" in (tmp_path / "report.html").read_text()
