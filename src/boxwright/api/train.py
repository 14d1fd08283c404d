"""`boxwright.train`"""

import difflib
import inspect
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from boxwright.artifacts.bundled import is_bundled_model
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.filesystem import StrPath
from boxwright.inference.detector import Detector
from boxwright.inference.loading import load
from boxwright.training.config import DEFAULT_AUGMENTATIONS, TrainingConfig
from boxwright.training.events import ProgressCallback
from boxwright.training.timer import BudgetTimer
from boxwright.validation import require_extra


def train(
    data: DatasetSources,
    out: StrPath,
    *,
    family: str | None = None,
    preset: str | None = None,
    masks: bool = False,
    options: Mapping[str, Any] | None = None,
    minutes: float | None = None,
    epochs: int | None = None,
    latency: float | None = None,
    backbone: str | None = None,
    pretrained: bool = True,
    warm_start: bool = True,
    size: int | None = None,
    tile: int | None = None,
    batch_size: int | None = None,
    start_from: StrPath | None = None,
    teacher: StrPath | None = None,
    unlabelled: StrPath | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    group_by: str | None = None,
    augmentations: Collection[str] = DEFAULT_AUGMENTATIONS,
    seed: int = 0,
    learning_rate: float | None = None,
    cross_validate: bool = True,
    self_contained: bool = False,
    on_progress: ProgressCallback | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **dataset_options: Any,
) -> Detector:
    """Train a detector into the run directory `out`, and return it.

    The arguments are the options of `boxwright train`; `start_from` is `--from`. `dataset_options` are keywords of
    `read_dataset`. The validation metrics are in `detector.card.about["scores"]`.

    `on_progress` receives a `StepEvent` after each gradient step and a `ValidationEvent` after each evaluation. If it
    raises `StopTraining`, the run saves the model that it has so far.
    """
    timer = BudgetTimer()
    require_known_keywords(train, dataset_options, read_dataset)
    require_extra("train", "torch", "timm", "onnx", "onnxruntime", "safetensors")
    family_options = dict(options or {})
    if masks:
        family_options["masks"] = True
    config = TrainingConfig(
        family=family,
        preset=preset,
        backbone=backbone,
        options=json.loads(json.dumps(family_options)),  # as `run.json` will give them back: lists, not tuples
        pretrained=pretrained,
        warm_start=warm_start,
        minutes=minutes,
        epochs=epochs,
        latency=latency,
        size=size,
        tile=tile,
        batch_size=batch_size,
        start_from=_resolve_stored_path(start_from),
        teacher=_resolve_stored_path(teacher),
        unlabelled=_resolve_stored_path(unlabelled),
        train_split=train_split,
        val_split=val_split,
        group_by=group_by,
        augmentations=tuple(augmentations),
        seed=seed,
        learning_rate=learning_rate,
        cross_validate=cross_validate,
        self_contained=self_contained,
    )
    dataset = read_dataset(data, **dataset_options)

    from boxwright.training.trainer import run_training

    run_training(
        dataset, Path(out), config, timer, device=device, resume=resume, overwrite=overwrite, on_progress=on_progress
    )
    return load(out)


def require_known_keywords(function: Callable[..., Any], keywords: Iterable[str], *callees: Callable[..., Any]) -> None:
    """Raise a TypeError that names `function` for a keyword that neither it nor its `callees` accept."""
    known_keywords = [
        name
        for accepting_function in (function, *callees)
        for name, parameter in inspect.signature(accepting_function).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    for keyword in keywords:
        if keyword not in known_keywords:
            matches = difflib.get_close_matches(keyword, known_keywords, n=1)
            hint = f". Did you mean '{matches[0]}'?" if matches else ""
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument '{keyword}'{hint}")


def _resolve_stored_path(path: StrPath | None) -> str | None:
    """Make a path absolute, since the run may be resumed from another working directory."""
    if path is None:
        return None
    return os.fspath(Path(path).resolve() if Path(path).exists() and not is_bundled_model(path) else path)
