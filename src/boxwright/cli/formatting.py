"""The plain-text form of each command's result."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

MAX_PROBLEMS_PER_KIND = 8
SI_PREFIXES = ("", "k", "M", "G", "T")
AP_COLUMNS = {
    "AP": "AP",
    "AP50": "AP50",
    "AP75": "AP75",
    "voc_11_point": "VOC 11-point",
    "voc_all_point": "VOC all-point",
}


def _format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "-" if value is None else format(value, format_spec)


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table whose first column is left-aligned and whose others are right-aligned."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([first.ljust(first_width), *map(str.rjust, others, widths, strict=True)]) for first, *others in rows
    ]


def _format_named_metrics(metrics: Mapping[str, Any], *keys: str) -> str:
    return "  ".join(f"{key.replace('_', ' ')} {_format_number(metrics[key])}" for key in keys)


def format_metrics(metrics: Mapping[str, Any]) -> str:
    """Format the result of `evaluate`."""
    measure_text = "Masks. " if metrics.get("measure") == "masks" else ""
    lines = [
        f"Split '{metrics['split']}': {metrics['images']} images, {metrics['objects']} objects. "
        f"{measure_text}VOC metrics at IoU {metrics['voc_iou']:g}.",
        "",
        *_align_columns(_build_class_table(metrics)),
        "",
        _format_named_metrics(metrics, "AP_small", "AP_medium", "AP_large"),
        _format_named_metrics(metrics, "AR_small", "AR_medium", "AR_large", "AR1", "AR10", "AR100"),
        *_format_optional_metrics(metrics),
    ]
    return "\n".join(lines)


def _build_class_table(metrics: Mapping[str, Any]) -> list[list[str]]:
    rows = [["class", "objects", *AP_COLUMNS.values(), "count bias", "count error"]]
    for name, class_metrics in (("all", metrics), *metrics["classes"].items()):
        average_precisions = [_format_number(class_metrics[key]) for key in AP_COLUMNS]
        count_bias = _format_number(class_metrics.get("count_bias"), "+z.2f")
        count_error = _format_number(class_metrics.get("count_mae"), ".2f")
        rows.append([name, str(class_metrics["objects"]), *average_precisions, count_bias, count_error])
    if metrics.get("baseline"):
        overall_difference = metrics["baseline"]["difference"]
        differences = [overall_difference, *overall_difference["classes"].values()]
        rows[0].append("AP minus baseline")
        for row, difference in zip(rows[1:], differences, strict=True):
            row.append(_format_number(difference["AP"], "+z.3f"))
    return rows


def _format_optional_metrics(metrics: Mapping[str, Any]) -> list[str]:
    lines = []
    if "max_detections" in metrics and metrics["max_detections"] is None:
        lines.append("An image has over 100 objects of a class, so COCO's limit of 100 detections is not applied.")
    if _format_number(metrics.get("AP_uncapped", metrics["AP"])) != _format_number(metrics["AP"]):
        uncapped_text = _format_named_metrics(metrics, "AP_uncapped", "AP50_uncapped", "AR_uncapped")
        lines.append(f"These count at most 100 detections per class and image, as COCO does. With all: {uncapped_text}")
    if "AP_interval" in metrics:
        bounds = *metrics["AP_interval"], *metrics["AP50_interval"]
        lines.append("95% bootstrap intervals: AP {:.3f} to {:.3f}, AP50 {:.3f} to {:.3f}".format(*bounds))
    if metrics.get("empty_images"):
        template = "{false_alarms_per_empty_image:.2f} false positives per image in {empty_images} empty images"
        lines.append(template.format(**metrics))
    if metrics["best_f1"]:
        template = "Best F1 {f1:.3f} at score {threshold:.2f}: precision {precision:.3f}, recall {recall:.3f}"
        lines.append(template.format(**metrics["best_f1"]))
    if metrics.get("masks"):
        lines.append("Masks: " + _format_named_metrics(metrics["masks"], "AP", "AP50", "AP75"))
    if metrics.get("images_without_masks"):
        lines.append(f"Skipped {metrics['images_without_masks']} images that have an object without a mask.")
    return lines


def format_proposal_recall(result: Mapping[str, Any]) -> str:
    """Format the result of `evaluate_proposals`."""
    rows = [["at most", "mean boxes", "recall", "MABO"]]
    for point in result["curve"]:
        mean_box_count = f"{point['boxes']:.0f}"
        rows.append(
            [str(point["limit"]), mean_box_count, _format_number(point["recall"]), _format_number(point["MABO"])]
        )
    title = "Split '{split}': {images} images, {objects} objects. Recall at IoU {iou:g}.".format(**result)
    return "\n".join([title, "", *_align_columns(rows)])


def format_timings(result: Mapping[str, Any]) -> str:
    """Format the result of `benchmark`."""
    rows = [(step, f"{milliseconds:.2f} ms") for step, milliseconds in result["milliseconds"].items()]
    title = "{model} at {size} px on {engine}, median of {runs} runs".format(**result)
    throughput = f"Streamed: {result['streamed_images_per_second']:.1f} images per second"
    return "\n".join([title, *_align_columns(rows), throughput])


def _format_with_si_prefix(value: float | None, unit: str = "") -> str:
    if not value:
        return "-"
    digit_count = len(str(int(value)))
    exponent = min((digit_count - 1) // 3, len(SI_PREFIXES) - 1)
    return f"{value / 1000**exponent:.3g} {SI_PREFIXES[exponent]}{unit}".strip()


def _format_shape(values: Sequence[float] | None, default: str = "-") -> str:
    return "×".join(f"{value:g}" for value in values) if values else default


def format_layer_summary(result: Mapping[str, Any]) -> str:
    """Format the result of `inspect`."""
    rows = [["layer", "type", "output", "receptive field", "stride", "parameters", "bytes", "FLOPs", "if dense"]]
    for layer in result["layers"]:
        shapes = [
            _format_shape(layer["output"]),
            _format_shape(layer["receptive_field"], default="all"),
            _format_shape(layer["stride"]),
        ]
        costs = [_format_with_si_prefix(layer[key]) for key in ("parameters", "bytes", "flops", "dense_parameters")]
        rows.append([layer["name"], layer["kind"], *shapes, *costs])
    input_text = _format_shape(result["size"])
    parameter_text = _format_with_si_prefix(result["parameters"])
    size_text = _format_with_si_prefix(result["bytes"], "B")
    flop_text = _format_with_si_prefix(result["flops"], "FLOPs")
    lines = [
        *_align_columns(rows),
        "",
        f"{result['network']} at {input_text}: {parameter_text} parameters, {size_text}, {flop_text}.",
        "'if dense' is the parameter count of a fully connected layer with the same input and one unit per channel.",
    ]
    if "patch" in result:
        lines.append("The receptive field of cell {cell} of {layer} is the box {patch}.".format(**result))
    return "\n".join(lines)


def format_thresholds(result: Mapping[str, Any]) -> str:
    """Format the result of `choose_thresholds`."""
    rows = [["class", "threshold", "precision", "recall", "detections", "objects"]]
    for name, operating_point in result["classes"].items():
        values = [_format_number(operating_point[key]) for key in ("threshold", "precision", "recall")]
        rows.append([name, *values, str(operating_point["found"]), str(operating_point["objects"])])
    footer = "Chosen for {goal} on '{split}', and saved in {model}.".format(**result)
    return "\n".join([*_align_columns(rows), "", footer])


def format_check_result(result: Mapping[str, Any]) -> str:
    """Format the result of `check`."""
    splits = result["splits"]
    rows = [["", *splits]]
    for title, key in {"images": "images", "empty images": "empty_images", "boxes": "boxes"}.items():
        rows.append([title, *(str(split[key]) for split in splits.values())])
    for name in result["classes"]:
        rows.append([f"  {name}", *(str(split["classes"][name]) for split in splits.values())])
    lines = [f"Format: {result['format']}", "", *_align_columns(rows), ""]
    if result["box_sides"]:
        template = (
            "Box sizes: {smallest:g} to {largest:g} px, median {median:g}. "
            "{small} small, {medium} medium, {large} large."
        )
        lines += [template.format(**result["box_sides"]), ""]
    lines += _format_problems(result["problems"]) or ["No problems found."]
    return "\n".join(lines)


def _format_problems(problems: Sequence[Mapping[str, Any]]) -> list[str]:
    messages_by_group = defaultdict(list)
    for problem in problems:
        message = problem["message"]
        if problem["file"] not in message:
            line_text = f", line {problem['line']}" if problem["line"] else ""
            message = f"{problem['file']}{line_text}: {message}"
        messages_by_group[problem["severity"], problem["kind"]].append(message)
    lines = []
    for (severity, kind), messages in messages_by_group.items():
        lines.append(f"{severity.capitalize()}: {len(messages)} {kind}")
        lines += [f"  {message}" for message in messages[:MAX_PROBLEMS_PER_KIND]]
        if len(messages) > MAX_PROBLEMS_PER_KIND:
            lines.append(f"  and {len(messages) - MAX_PROBLEMS_PER_KIND} more; --json lists all")
    return lines
