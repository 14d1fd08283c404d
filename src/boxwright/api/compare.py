"""`boxwright.compare`"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from PIL import Image

from boxwright.api.benchmark import benchmark
from boxwright.api.evaluate import evaluate
from boxwright.api.train import require_known_keywords, train
from boxwright.artifacts.card import encode_indented_json
from boxwright.artifacts.model_file import MODEL_FILE
from boxwright.data.dataset import Dataset
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.errors import BoxwrightError
from boxwright.evaluation.runner import select_evaluation_split
from boxwright.filesystem import StrPath, require_outside_inputs
from boxwright.images.decoding import decode_image
from boxwright.images.transforms import letterbox_image
from boxwright.inference.detector import Detector
from boxwright.output_directory import OutputDirectory
from boxwright.subsampling import subsample_evenly
from boxwright.validation import require_extra

log = logging.getLogger(__name__)

type ComparisonRow = dict[str, Any]

TIMED_IMAGE_COUNT = 10
GALLERY_IMAGE_COUNT = 4
GALLERY_IMAGE_SIZE = 480
ROWS_FILE = "comparison.json"
TABLE_FILE = "comparison.md"
PLOT_FILE = "comparison.png"
GALLERY_FILE = "pictures.jpg"
OUTPUT_FILES = (ROWS_FILE, TABLE_FILE, PLOT_FILE, GALLERY_FILE)
CACHED_ROW_FILE = "compared.json"  # in each run directory
COLUMNS = {  # row key: (title, format)
    "family": ("Family", "{}"),
    "backbone": ("Backbone", "{}"),
    "voc_11_point": ("11-point mAP", "{:.3f}"),
    "AP50": ("AP50", "{:.3f}"),
    "AP": ("AP", "{:.3f}"),
    "milliseconds": ("ms per image", "{:.0f}"),
    "training_seconds": ("Training, s", "{}"),
}


def compare(
    data: DatasetSources,
    out: StrPath,
    *,
    minutes: float,
    families: Iterable[str] | None = None,
    preset: str | None = None,
    backbone: str | None = None,
    **training_options: Any,
) -> list[ComparisonRow]:
    """Train each family for `minutes`, without a warm start, and evaluate all on the same images.

    `out` gets the run directories, a table, a plot and a gallery. A repeated call resumes. A family that fails has an
    `error` in its row, and the others continue. `training_options` are keywords of `train`.
    """
    require_known_keywords(compare, training_options, train, read_dataset)
    require_extra("train", "torch", "matplotlib")
    from boxwright.models import FAMILIES, get_family
    from boxwright.training.devices.selection import select_device
    from boxwright.training.distributed.process_group import init_distributed

    family_names = list(dict.fromkeys(families or FAMILIES))
    for family in family_names:
        get_family(family)
    dataset = read_dataset(data)
    require_outside_inputs(Path(out), dataset.input_paths)
    training_options |= {
        "minutes": minutes,
        "preset": preset,
        "backbone": backbone,
        "warm_start": False,
        "cross_validate": False,  # Every family is evaluated on the same held-out images.
        "resume": True,
    }

    # Under torchrun every rank trains, and rank 0 alone locks the directory, measures and writes.
    distributed = init_distributed(select_device(training_options.get("device")))
    directory = OutputDirectory(Path(out))
    rows: list[ComparisonRow] = []
    drawings = {}

    def lock_directory(stack: ExitStack) -> None:
        stack.enter_context(directory.lock())
        _adopt_unrecorded_outputs(directory)
        directory.require_replaceable(OUTPUT_FILES)

    def measure_detector(detector: Detector) -> ComparisonRow:
        _, samples = select_evaluation_split(dataset, None, detector.card.exposure)
        paths = [sample.path for sample in samples]
        row = _load_or_measure_row(directory, detector, dataset, paths)
        gallery_paths = subsample_evenly(paths, GALLERY_IMAGE_COUNT)
        drawings[detector.card.family] = [_draw_detections(detector, path) for path in gallery_paths]
        return row

    with ExitStack() as stack:
        distributed.run_on_main_and_broadcast(partial(lock_directory, stack))
        for index, family in enumerate(family_names):
            log.info("%s (%d of %d)", family, index + 1, len(family_names))
            try:
                detector = train(dataset, directory.path / family, family=family, **training_options)
                row = distributed.run_on_main_and_broadcast(partial(measure_detector, detector))
            except BoxwrightError as error:
                log.warning("%s failed: %s", family, error)
                row = {"family": family, "error": str(error)}
            rows.append(row)
        if all("error" in row for row in rows):
            raise BoxwrightError(f"No family could be trained. {rows[0]['error']}")
        distributed.run_on_main_and_broadcast(lambda: _write_outputs(directory, rows, drawings))
    return rows


def format_comparison_table(rows: Iterable[ComparisonRow]) -> str:
    """Format the rows of `compare` as a Markdown table."""
    lines = [[title for title, _ in COLUMNS.values()], ["---"] * len(COLUMNS)]
    for row in rows:
        lines.append(
            ["-" if row.get(key) is None else template.format(row[key]) for key, (_, template) in COLUMNS.items()]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _adopt_unrecorded_outputs(directory: OutputDirectory) -> None:
    """Boxwright 0.1 stored no checksums. A family's cached row proves that `compare` wrote into the directory."""
    if directory.has_manifest:
        return
    row_names = [
        f"{path.parent.name}/{path.name}"
        for path in directory.path.glob(f"*/{CACHED_ROW_FILE}")
        if path.with_name(MODEL_FILE).exists()
    ]
    directory.adopt_files(row_names)
    if row_names and (directory.path / ROWS_FILE).exists():
        directory.adopt_files(OUTPUT_FILES)


def _load_or_measure_row(
    directory: OutputDirectory, detector: Detector, dataset: Dataset, paths: Sequence[Path]
) -> ComparisonRow:
    card = detector.card
    row_name = f"{card.family}/{CACHED_ROW_FILE}"
    row_path = directory.path / row_name
    if directory.is_own_file(row_name) and row_path.stat().st_mtime >= row_path.with_name(MODEL_FILE).stat().st_mtime:
        return msgspec.json.decode(row_path.read_bytes())
    metrics = evaluate(dataset, detector)
    timed_paths = subsample_evenly(paths, TIMED_IMAGE_COUNT)
    row = {
        "family": card.family,
        "backbone": card.backbone,
        "split": metrics["split"],
        "images": metrics["images"],
        "voc_11_point": metrics["voc_11_point"],
        "AP50": metrics["AP50"],
        "AP": metrics["AP"],
        "milliseconds": benchmark(detector, timed_paths, runs=len(timed_paths))["milliseconds"]["total"],
        "training_seconds": card.about["seconds"],
    }
    directory.write_file(row_name, encode_indented_json(row))
    return row


def _draw_detections(detector: Detector, path: Path) -> Image.Image:
    detections = detector(path)
    view = letterbox_image(decode_image(path, GALLERY_IMAGE_SIZE, detector.card.imaging), GALLERY_IMAGE_SIZE, 1)
    height, width = view.pixels.shape[:2]
    boxes = view.placement.to_view(detections.boxes)
    return replace(detections, boxes=boxes, width=width, height=height).draw(view.pixels)


def _write_outputs(
    directory: OutputDirectory, rows: Sequence[ComparisonRow], drawings: dict[str, list[Image.Image]]
) -> None:
    from boxwright.report.plots import encode_figure, plot_accuracy_against_latency, plot_detection_gallery

    plot = plot_accuracy_against_latency([row for row in rows if "error" not in row])
    directory.write_file(ROWS_FILE, encode_indented_json(rows))
    directory.write_file(TABLE_FILE, f"{format_comparison_table(rows)}\n".encode())
    directory.write_file(PLOT_FILE, encode_figure(plot, ".png"))
    directory.write_file(GALLERY_FILE, encode_figure(plot_detection_gallery(drawings), ".jpg"))
