"""Timing, running a function in a process of its own, and printing Markdown tables. For Linux.

This module imports only the standard library, because the peer's interpreter runs it too.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from importlib import import_module
from pathlib import Path
from statistics import median
from time import perf_counter

BOXWRIGHT_COMMAND = (sys.executable, "-m", "boxwright")
HARNESS_PATH = Path(__file__).resolve()


def to_absolute_path(text):
    """Parse a path argument. Symbolic links are kept, since resolving one would leave a virtual environment."""
    return Path(text).absolute()


def measure_seconds(function, *arguments, **options):
    start_time = perf_counter()
    function(*arguments, **options)
    return perf_counter() - start_time


def measure_latency(function, inputs, min_seconds):
    """Return the median milliseconds of a call, over whole passes of `inputs`, after an equally long warm-up."""

    def run_passes():
        durations = []
        while sum(durations) < min_seconds:
            durations += [measure_seconds(function, item) for item in inputs]
        return durations

    run_passes()
    return 1000 * median(run_passes())


def measure_throughput(results):
    """Return the items per second of an iterator after its first item, which includes startup."""
    next(results)
    start_time = perf_counter()
    return sum(1 for _ in results) / (perf_counter() - start_time)


def run_in_process(function, *arguments, python=sys.executable):
    """Call a function of a benchmark module in a new process. The arguments and the result pass as JSON."""
    module_name = Path(function.__code__.co_filename).stem
    command = [python, HARNESS_PATH, module_name, function.__name__]
    process = subprocess.run(command, input=json.dumps(arguments, default=str), capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    return json.loads(process.stdout.splitlines()[-1])


def measure_command(*command):
    """Return the seconds and the peak MiB of a whole process."""
    # A child's peak memory starts from its parent's, so a small process starts the command.
    return run_in_process(_measure_child_process, command)


def _measure_child_process(command):
    import resource

    seconds = measure_seconds(subprocess.run, list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def read_memory_mebibytes(field, process_id="self"):
    """Return a field of a process's status: "VmRSS" for its resident memory, or "VmHWM" for the peak."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


@contextmanager
def enter_temporary_directory():
    """Work in a temporary directory, and keep Ultralytics inside it and offline."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ.update(
            YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=directory, OPENVINO_TELEMETRY_OPTOUT="1"
        )
        Path("Ultralytics").mkdir()
        Path("Ultralytics/Arial.ttf").touch()  # It would download this font even with plots disabled.
        yield


def format_ratio(ratio):
    return f"{ratio:.2f}×"


def _format_cell(cell):
    if not isinstance(cell, float):
        return str(cell)
    if cell >= 100:
        return f"{cell:,.0f}"
    return f"{cell:.3f}" if cell < 1 else f"{cell:.3g}"


def print_row(*cells):
    print(f"| {' | '.join(map(_format_cell, cells))} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


if __name__ == "__main__":
    result = getattr(import_module(sys.argv[1]), sys.argv[2])(*json.load(sys.stdin))
    print(f"\n{json.dumps(result)}")
