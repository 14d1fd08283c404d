"""Run in an environment that holds only the base install: check its size, and that it predicts without PyTorch."""

import subprocess
import sys
import tempfile
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

from boxwright.artifacts.bundled import MODEL_NAMES

MAX_INSTALL_MB = 560
EXECUTABLE = Path(sys.executable).with_name("boxwright")

packages = [package for package in distributions() if package.name != "pip"]
install_mb = sum(Path(file.locate()).stat().st_size for package in packages for file in package.files) / 1e6
print(f"Base install: {install_mb:.0f} MB (limit {MAX_INSTALL_MB})")
assert install_mb <= MAX_INSTALL_MB
assert find_spec("torch") is None
assert version("boxwright") in subprocess.check_output([EXECUTABLE, "--version"], text=True)

with tempfile.TemporaryDirectory() as directory:
    image_path = Path(directory, "a.jpg")
    Image.new("RGB", (64, 48)).save(image_path)
    for model_name in MODEL_NAMES:
        output_directory = Path(directory, model_name)
        subprocess.run(
            [EXECUTABLE, "predict", image_path, "--model", model_name, "--out", output_directory], check=True
        )
        assert (output_directory / image_path.name).exists()
    refusal = subprocess.run([EXECUTABLE, "train", directory, "--out", directory], capture_output=True, text=True)
assert refusal.returncode == 1
assert 'pip install ".[train]"' in refusal.stderr, refusal.stderr
