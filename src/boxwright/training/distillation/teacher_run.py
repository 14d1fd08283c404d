"""The run that trains a teacher within its student's budget, in a subdirectory of the student's run."""

import shutil

import msgspec
from msgspec.structs import replace

from boxwright.filesystem import write_atomically
from boxwright.training.config import TrainingConfig
from boxwright.training.run_directory import RunDirectory, quote_config, unquote_config

TEACHER_DIRECTORY = ".teacher-run"
STUDENT_CONFIG_FILE = "student.json"
TEACHER_BUDGET_FRACTION = 0.35


class TeacherRun:
    """The student's `run.json` exists only once the teacher is complete, so its options are stored here until then."""

    def __init__(self, student_run: RunDirectory) -> None:
        self.directory = RunDirectory(student_run.path.absolute() / TEACHER_DIRECTORY)
        self._student_config_path = self.directory.path / STUDENT_CONFIG_FILE

    @property
    def is_started(self) -> bool:
        return self._student_config_path.exists()

    def read_student_config(self) -> TrainingConfig:
        return unquote_config(msgspec.json.decode(self._student_config_path.read_bytes(), type=TrainingConfig))

    def write_student_config(self, config: TrainingConfig) -> None:
        write_atomically(self._student_config_path, msgspec.json.encode(quote_config(config)))

    def remove_directory(self) -> None:
        if self.is_started:
            shutil.rmtree(self.directory.path)


def create_teacher_config(student_config: TrainingConfig) -> TrainingConfig:
    """Return the options of an `accurate` teacher. It holds images out, so that the student can validate on them."""
    return replace(
        student_config,
        preset="accurate",
        backbone=None,
        options={},
        start_from=None,
        size=None,
        latency=None,
        unlabelled=None,
        cross_validate=False,
        minutes=student_config.minutes and max(TEACHER_BUDGET_FRACTION * student_config.minutes, 0.01),
    )
