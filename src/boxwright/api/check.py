"""`boxwright.check`"""

from pathlib import Path
from typing import Any

from boxwright.data.dataset import Dataset, Problem
from boxwright.data.image_metadata import estimate_intensity_range
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.data.operations import apply_decode_options
from boxwright.data.statistics import summarize_box_sizes, summarize_split
from boxwright.data.validation import validate_dataset
from boxwright.errors import BoxwrightError
from boxwright.filesystem import StrPath, require_outside_inputs
from boxwright.images.decode_options import DecodeOptions
from boxwright.output_files import require_replaceable
from boxwright.report.contact_sheet import save_contact_sheet


def check(data: DatasetSources, *, sheet: StrPath | None = None, **dataset_options: Any) -> dict[str, Any]:
    """Return a dataset's counts, box sizes and problems, as `check --json` prints them.

    `sheet` is the path of a contact sheet to write. Further arguments are those of `read_dataset`.
    """
    dataset = read_dataset(data, lenient=True, **dataset_options)
    if sheet:
        require_outside_inputs(Path(sheet), dataset.input_paths)
        require_replaceable(Path(sheet), "sheet")
    dataset = _apply_estimated_levels(dataset)
    problems, readable_samples = validate_dataset(dataset)
    if sheet:
        save_contact_sheet(readable_samples, dataset.names, Path(sheet))
    problems.sort(key=lambda problem: problem.severity)
    return {
        "format": dataset.format,
        "classes": dataset.names,
        "splits": {name: summarize_split(samples, dataset.names) for name, samples in dataset.splits.items()},
        "box_sides": summarize_box_sizes(dataset.samples),
        "problems": [_serialize_problem(problem) for problem in problems],
    }


def _apply_estimated_levels(dataset: Dataset) -> Dataset:
    try:
        levels = estimate_intensity_range(dataset.samples)
    except BoxwrightError:  # `validate_dataset` reports the unreadable image.
        return dataset
    return apply_decode_options(dataset, dataset.imaging.with_defaults(DecodeOptions(levels=levels)))


def _serialize_problem(problem: Problem) -> dict[str, Any]:
    return {
        "code": problem.code,
        "kind": problem.description,
        "file": str(problem.file),
        "message": problem.message,
        "line": problem.line,
        "severity": problem.severity,
    }
