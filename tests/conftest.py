import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import boxwright
from support.shapes import write_shapes

IS_XDIST_WORKER = "PYTEST_XDIST_WORKER" in os.environ
LOCAL_URL_PREFIXES = ("file:", "data:", "blob:", "http://127.0.0.1:")

if IS_XDIST_WORKER:  # The workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use the shared run as slow, and order the files so that no xdist worker waits for it."""
    dependent_items = [item for item in items if "trained_run_directory" in item.fixturenames]
    for item in dependent_items:
        item.add_marker(pytest.mark.slow)
    dependent_paths = list(dict.fromkeys(item.path for item in dependent_items))
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    # One file starts the shared run. The other slow files run meanwhile, and the quick ones balance the workers last.
    ranks = dict.fromkeys(slow_paths, 1) | dict.fromkeys(dependent_paths, 2) | dict.fromkeys(dependent_paths[:1], 0)
    items.sort(key=lambda item: ranks.get(item.path, 3))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data_directory():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the public datasets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def shapes_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), range(80))


@pytest.fixture(scope="session")
def trained_run_directory(shapes_dataset, tmp_path_factory):
    """A run that has converged on `shapes_dataset`. The xdist workers share it, so no test may modify it."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if IS_XDIST_WORKER else base_directory) / "shapes-run"
    with FileLock(f"{directory}.lock"):
        boxwright.train(shapes_dataset, directory, preset="fast", epochs=20, size=160, device="cpu", resume=True)
    return directory


@pytest.fixture(scope="module")
def float32_training():
    """Skip the check of reduced precisions, which takes most of a tiny run, in a module that tests something else."""
    from boxwright.training import finalization

    def allow_only_float32(model, context, backbone, samples):
        return finalization.set_precisions(model, ["float32"]), []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finalization, "_enable_reduced_precisions", allow_only_float32)
        yield


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    """The unpacked runs of `families.tar.xz`, which tests/saved/README.md describes."""
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "saved/format-1/families.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="session")
def run_cli():
    def run_command(*arguments):
        command = [sys.executable, "-m", "boxwright", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    return run_command


@pytest.fixture(scope="module")
def chromium_browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)  # without the browser's own background traffic


@pytest.fixture
def browser_page(chromium_browser):
    """A page of headless Chromium. The test fails on a script error or on a request to another host."""
    errors = []

    def check_request(request):
        if not request.url.startswith(LOCAL_URL_PREFIXES):
            errors.append(request.url)

    with chromium_browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", check_request)
        yield page
    assert not errors


@pytest.fixture
def set_signal_handler():
    original_handlers = {}

    def set_handler(signal_number, handler):
        original_handlers[signal_number] = signal.signal(signal_number, handler)

    yield set_handler
    for signal_number, handler in original_handlers.items():
        signal.signal(signal_number, handler)
