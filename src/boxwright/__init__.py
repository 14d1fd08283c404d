"""Train an object detector in minutes on a CPU, then run it anywhere without PyTorch."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# These libraries report usage by default, OpenVINO as soon as it is imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
# A timeout of millions of seconds, set to mean "none", overflows epoll in the hub's client and fails every download.
for _timeout_name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if len(os.environ.get(_timeout_name, "")) > 6:
        os.environ[_timeout_name] = "999999"

if TYPE_CHECKING:
    from boxwright import geometry as geometry
    from boxwright.analysis.fully_convolutional import to_convolutional as to_convolutional
    from boxwright.api.benchmark import benchmark as benchmark
    from boxwright.api.cache import cache as cache
    from boxwright.api.check import check as check
    from boxwright.api.compare import compare as compare
    from boxwright.api.convert import convert as convert
    from boxwright.api.evaluate import evaluate as evaluate
    from boxwright.api.export import export as export
    from boxwright.api.import_model import import_model as import_model
    from boxwright.api.inspect import inspect as inspect
    from boxwright.api.label import label as label
    from boxwright.api.predict import predict as predict
    from boxwright.api.propose import evaluate_proposals as evaluate_proposals
    from boxwright.api.propose import propose as propose
    from boxwright.api.propose import selective_search as selective_search
    from boxwright.api.review import review as review
    from boxwright.api.serve import serve as serve
    from boxwright.api.thresholds import choose_thresholds as choose_thresholds
    from boxwright.api.track import track as track
    from boxwright.api.train import train as train
    from boxwright.data.loading import read_dataset as read_dataset
    from boxwright.data.readers.arrays import dataset_from_arrays as dataset_from_arrays
    from boxwright.errors import BoxwrightError as BoxwrightError
    from boxwright.inference.detections import Detections as Detections
    from boxwright.inference.detector import Detector as Detector
    from boxwright.inference.loading import load as load
    from boxwright.tracking.tracker import Tracker as Tracker
    from boxwright.training.events import StepEvent as StepEvent
    from boxwright.training.events import StopTraining as StopTraining
    from boxwright.training.events import TrainingEvent as TrainingEvent
    from boxwright.training.events import ValidationEvent as ValidationEvent

# Imported on first use, so that a command pays only for what it needs.
_HOMES = {
    "BoxwrightError": "errors",
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "Tracker": "tracking.tracker",
    "StepEvent": "training.events",
    "StopTraining": "training.events",
    "TrainingEvent": "training.events",
    "ValidationEvent": "training.events",
    "benchmark": "api.benchmark",
    "cache": "api.cache",
    "check": "api.check",
    "choose_thresholds": "api.thresholds",
    "compare": "api.compare",
    "convert": "api.convert",
    "dataset_from_arrays": "data.readers.arrays",
    "evaluate": "api.evaluate",
    "evaluate_proposals": "api.propose",
    "export": "api.export",
    "import_model": "api.import_model",
    "inspect": "api.inspect",
    "label": "api.label",
    "load": "inference.loading",
    "predict": "api.predict",
    "propose": "api.propose",
    "read_dataset": "data.loading",
    "review": "api.review",
    "selective_search": "api.propose",
    "serve": "api.serve",
    "to_convolutional": "analysis.fully_convolutional",
    "track": "api.track",
    "train": "api.train",
}
__all__ = [
    name for name, home in _HOMES.items() if not home.startswith("analysis.")
]  # `import *` must need no PyTorch.


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return import_module("boxwright.geometry")
    if name not in _HOMES:
        raise AttributeError(f"module 'boxwright' has no attribute {name!r}")
    return getattr(import_module(f"boxwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "geometry"]
