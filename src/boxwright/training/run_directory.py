"""The files of a run. A run that replaces a complete one is staged in a subdirectory until it is complete too."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from boxwright.artifacts.card import FORMAT_VERSION, ModelCard, decode_versioned_json, encode_indented_json
from boxwright.artifacts.model_file import METRICS_FILE, MODEL_FILE, ModelArchive, encode_model
from boxwright.data.dataset import Sample
from boxwright.data.splits import TrainValSplit
from boxwright.errors import BoxwrightError
from boxwright.filesystem import escape_surrogates
from boxwright.models.checkpoint import WEIGHTS_FILE, encode_checkpoint
from boxwright.nn.network import Network
from boxwright.output_directory import OutputDirectory
from boxwright.training.config import TrainingConfig
from boxwright.training.planning.plan import TrainingPlan

RUN_FILE = "run.json"
SPLIT_FILE = "split.json"
REPORT_FILE = "report.html"
CHECKPOINT_FILE = "checkpoint.safetensors"
STAGING_DIRECTORY = ".pending-run"
PLANNER_VERSION = 2  # Version 1 did not stratify its split, and derived no family option from the data.
QUOTED_PREFIX = "percent-encoded:"
# In the order in which they are written. The model is last, so its presence means that the run is complete.
RUN_FILES = (RUN_FILE, SPLIT_FILE, METRICS_FILE, WEIGHTS_FILE, REPORT_FILE, MODEL_FILE)


class RunManifest(Struct, frozen=True, kw_only=True):
    """The contents of `run.json`."""

    format_version: int = FORMAT_VERSION
    quoted_config: TrainingConfig = field(name="settings")  # from `quote_config`
    plan: TrainingPlan
    data_digest: str  # of the images and labels, so that resuming detects a change
    launch_id: str = field(name="launch", default="")  # of the torchrun launch whose restarts resume the run
    planner_version: int = 1  # A resumed run keeps the rules that it started with.

    @property
    def config(self) -> TrainingConfig:
        return unquote_config(self.quoted_config)


def quote_config(config: TrainingConfig) -> TrainingConfig:
    """Percent-encode each value that JSON cannot hold, such as a path that is not UTF-8."""
    return _map_text_fields(config, _quote_text)


def unquote_config(config: TrainingConfig) -> TrainingConfig:
    """Invert `quote_config`."""
    return _map_text_fields(config, _unquote_text)


def _quote_text(text: str) -> str:
    if escape_surrogates(text) == text and not text.startswith(QUOTED_PREFIX):
        return text
    return QUOTED_PREFIX + quote(os.fsencode(text))


def _unquote_text(text: str) -> str:
    if not text.startswith(QUOTED_PREFIX):
        return text
    return os.fsdecode(unquote_to_bytes(text.removeprefix(QUOTED_PREFIX)))


def _map_text_fields(config: TrainingConfig, convert: Callable[[str], str]) -> TrainingConfig:
    text_fields = {name: convert(value) for name, value in asdict(config).items() if isinstance(value, str)}
    return replace(config, **text_fields)


class RunDirectory:
    """Any process may read. Only rank 0 writes, while it holds `lock()`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_path = path / CHECKPOINT_FILE
        self.weights_path = path / WEIGHTS_FILE
        self.model_path = path / MODEL_FILE
        self._output = OutputDirectory(path)

    @property
    def is_started(self) -> bool:
        return (self.path / RUN_FILE).exists()

    @property
    def is_complete(self) -> bool:
        return self.model_path.exists()

    @property
    def has_run_files(self) -> bool:
        return any((self.path / name).exists() for name in (*RUN_FILES, CHECKPOINT_FILE))

    def open_staging_directory(self) -> RunDirectory:
        """Return the directory of the run that will replace this one. It need not exist."""
        return RunDirectory(self.path / STAGING_DIRECTORY)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory, keep other runs out of it, and finish an interrupted `publish_staged_run`."""
        with self._output.lock():
            if not self._output.has_manifest and self._has_valid_manifest():
                # Boxwright 0.1 stored no checksums. It wrote the report only after the model.
                self._output.adopt_files(name for name in RUN_FILES if name != REPORT_FILE or self.is_complete)
            self.publish_staged_run()
            yield

    def require_replaceable(self) -> None:
        """Raise if a run would replace a file that Boxwright did not write."""
        self._output.require_replaceable(RUN_FILES)
        if not self.is_started:  # The checkpoint changes too often for a checksum, so `run.json` vouches for it.
            self._output.require_replaceable([CHECKPOINT_FILE])

    def start_run(self, manifest: RunManifest, split: TrainValSplit, data_path: Path) -> None:
        """Delete the files of an incomplete earlier run, and write `run.json` and `split.json`."""
        root = data_path if data_path.is_dir() else data_path.parent

        def get_relative_path(sample: Sample) -> str:
            is_same_drive = sample.path.absolute().drive == root.absolute().drive
            return Path(os.path.relpath(sample.path, root) if is_same_drive else sample.path).as_posix()

        split_record: dict[str, Any] = {
            "val_name": split.val_name,
            "train": [get_relative_path(sample) for sample in split.train],
            "val": [get_relative_path(sample) for sample in split.val],
        }
        if split.fold_indices:
            split_record["folds"] = [split.fold_indices.get(sample.path) for sample in split.train]
        self.checkpoint_path.unlink(missing_ok=True)
        self._output.remove_files(RUN_FILES)
        self._output.write_file(RUN_FILE, encode_indented_json(manifest))
        split_json = escape_surrogates(json.dumps(split_record, indent=1, ensure_ascii=False))
        self._output.write_file(SPLIT_FILE, f"{split_json}\n".encode())

    def read_manifest(self) -> RunManifest:
        path = self.path / RUN_FILE
        return decode_versioned_json(path.read_bytes(), RunManifest, path)

    def write_metrics(self, history: Sequence[dict[str, Any]]) -> None:
        self._output.write_file(METRICS_FILE, msgspec.json.Encoder().encode_lines(history))

    def write_weights(self, card: ModelCard, network: Network) -> None:
        self._output.write_file(WEIGHTS_FILE, encode_checkpoint(card, network))

    def complete_run(self, model: ModelArchive, network: Network, report: bytes) -> None:
        """Write the final files and delete the checkpoint."""
        self.write_weights(model.card, network)
        self._output.write_file(REPORT_FILE, report)
        self._output.write_file(MODEL_FILE, encode_model(model))
        self.checkpoint_path.unlink()

    def publish_staged_run(self) -> None:
        """Replace this run by the staged one, if there is one and it is complete."""
        staged_run = self.open_staging_directory()
        if not staged_run.is_complete:
            return
        self.require_replaceable()
        self.checkpoint_path.unlink(missing_ok=True)
        for name in RUN_FILES:
            if (staged_run.path / name).exists():
                self._output.move_file(staged_run.path / name, name)
        shutil.rmtree(staged_run.path)

    def _has_valid_manifest(self) -> bool:
        try:
            self.read_manifest()
        except OSError, BoxwrightError:
            return False
        return True
