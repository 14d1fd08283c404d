"""The text that `label` and `review` print."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from boxwright.errors import format_truncated_list

MAX_LISTED_IMAGES = 5
CORRECTION_STEPS = {
    "label-studio": "Import tasks.json into Label Studio, correct the labels, and replace it with the JSON export.",
    "cvat": "Upload images/ and annotations.xml to CVAT, correct the labels, and replace that file with the export.",
    "labelme": "Open images/ in LabelMe and correct the labels.",
}


def format_label_summary(
    rows: Sequence[Mapping[str, Any]], directory: Path, format_name: str, labeled_sources: Sequence[Path]
) -> str:
    """Summarize the rows that `label` returned, and list the next steps."""
    box_count = sum(row["boxes"] for row in rows)
    empty_count = sum(row["boxes"] == 0 for row in rows)
    lines = [f"Wrote {len(rows)} images with {box_count} model-labelled boxes to {directory}."]
    if empty_count:
        lines.append(f"The model found nothing in {empty_count} of them. Check those for missed objects.")
    first_names = format_truncated_list([row["image"] for row in rows], MAX_LISTED_IMAGES)
    lines += [
        f"Review first: {first_names} (see review-order.csv).",
        "",
        "Next:",
        f"  1. {CORRECTION_STEPS.get(format_name.lower(), 'Correct the labels in that directory.')}",
        f"  2. Accept the images that needed no change: {_format_review_command(directory)}",
        f"  3. Train on what is reviewed: {_format_train_command([*labeled_sources, directory])}",
    ]
    return "\n".join(lines)


def format_review_status(reviewed_paths: Sequence[str], unreviewed_paths: Sequence[str], directory: Path) -> str:
    """Summarize the result of `review`, and give the next step."""
    lines = [f"{len(reviewed_paths)} of {len(reviewed_paths) + len(unreviewed_paths)} images are reviewed."]
    if unreviewed_paths:
        next_names = format_truncated_list([Path(path).name for path in unreviewed_paths], MAX_LISTED_IMAGES)
        lines.append(f"Review next: {next_names}.")
        lines.append(f"Accept the images that need no change: {_format_review_command(directory)}")
    if reviewed_paths:
        lines.append(f"Train on what is reviewed, with any earlier labels: {_format_train_command([directory])}")
    return "\n".join(lines)


def _format_review_command(directory: Path) -> str:
    return f"boxwright review {shlex.quote(str(directory))} IMAGE... (or --all)"


def _format_train_command(sources: Sequence[Path]) -> str:
    return f"boxwright train {shlex.join(map(str, sources))} --reviewed-only --out runs/next"
