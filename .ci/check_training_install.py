"""Predict and train with the Boxwright installed in a directory. Like a user's script, this has no main guard."""

import multiprocessing
import sys
from pathlib import Path

import boxwright
from support.shapes import CLASS_NAMES, write_shapes

multiprocessing.set_start_method("spawn")  # as on Windows and macOS, where a child process would run this file again
install_directory = Path(sys.argv[1]).resolve()
assert Path(boxwright.__file__).is_relative_to(install_directory)
data = write_shapes(install_directory / "data", range(8))
assert len(list(boxwright.predict(data))) == 8
detector = boxwright.train(data, install_directory / "run", preset="fast", epochs=1, size=64)
assert list(detector.classes) == CLASS_NAMES
assert (install_directory / "run/report.html").exists()
print(f"{install_directory.name}: predicts and trains")
