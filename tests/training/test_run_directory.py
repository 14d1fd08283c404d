"""`overwrite` and `resume` on a directory that already has files."""

import shutil

import pytest

import boxwright
from boxwright.output_directory import MANIFEST_FILE, OutputDirectory
from boxwright.training.run_directory import CHECKPOINT_FILE, RUN_FILES, STAGING_DIRECTORY, RunDirectory
from support.shapes import write_shapes
from support.training_launchers import SHORT_TRAINING_OPTIONS, train_until

pytestmark = pytest.mark.usefixtures("float32_training")

OPTIONS = SHORT_TRAINING_OPTIONS | {"batch_size": 2}


def read_run_files(directory):
    return {name: (directory / name).read_bytes() for name in RUN_FILES}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data"), range(6))


@pytest.fixture(scope="module")
def original_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    boxwright.train(data, directory, **OPTIONS)
    return directory


@pytest.fixture(scope="module")
def interrupted_overwrite(data, original_run, tmp_path_factory):
    directory = shutil.copytree(original_run, tmp_path_factory.mktemp("interrupted") / "run")
    train_until(lambda step, _: step == 1, data, directory, start_from=directory, overwrite=True, seed=7, **OPTIONS)
    return directory


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


@pytest.mark.parametrize("name", [*RUN_FILES, CHECKPOINT_FILE])
def test_overwrite_refuses_a_user_file(data, tmp_path, name):
    (tmp_path / name).write_text("the user's")
    with pytest.raises(boxwright.BoxwrightError, match=name):
        boxwright.train(data, tmp_path, overwrite=True, **OPTIONS)
    assert (tmp_path / name).read_text() == "the user's"


@pytest.mark.slow
class TestCompleteRun:
    def test_train_refuses_without_resume_or_overwrite(self, data, run):
        with pytest.raises(boxwright.BoxwrightError, match="already holds a run"):
            boxwright.train(data, run, **OPTIONS)

    def test_overwrite_refuses_an_edited_file(self, data, run):
        (run / "report.html").write_text("edited")
        with pytest.raises(boxwright.BoxwrightError, match=r"report\.html"):
            boxwright.train(data, run, overwrite=True, **OPTIONS)

    def test_failed_overwrite_keeps_the_run(self, data, original_run, run):
        with pytest.raises(boxwright.BoxwrightError, match="nonsense"):
            boxwright.train(data, run, backbone="nonsense", overwrite=True, **OPTIONS)
        assert read_run_files(run) == read_run_files(original_run)

    def test_interrupted_overwrite_keeps_the_run(self, original_run, interrupted_overwrite):
        assert read_run_files(interrupted_overwrite) == read_run_files(original_run)

    def test_resume_completes_an_interrupted_overwrite(self, data, original_run, interrupted_overwrite, tmp_path):
        run = shutil.copytree(interrupted_overwrite, tmp_path / "run")
        boxwright.train(data, run, resume=True, device="cpu")
        assert RunDirectory(run).read_manifest().config.seed == 7
        old_files = read_run_files(original_run)
        assert [name for name, content in read_run_files(run).items() if content == old_files[name]] == ["split.json"]
        assert not (run / STAGING_DIRECTORY).exists()

    def test_lock_finishes_an_interrupted_replacement(self, run):
        (run / STAGING_DIRECTORY).mkdir()
        (run / STAGING_DIRECTORY / "model.boxwright").write_text("new model")  # The other files have been moved.
        with RunDirectory(run).lock():
            assert (run / "model.boxwright").read_text() == "new model"

    def test_lock_adopts_a_run_without_checksums(self, run):
        (run / MANIFEST_FILE).unlink()
        with RunDirectory(run).lock():
            assert OutputDirectory(run).names == list(RUN_FILES)

    def test_resume_keeps_the_run_for_the_same_data(self, data, original_run, run):
        boxwright.train(data, run, resume=True)
        assert read_run_files(run) == read_run_files(original_run)

    def test_resume_rejects_another_option(self, data, run):
        with pytest.raises(boxwright.BoxwrightError, match=r"another seed \(0, not 5\)"):
            boxwright.train(data, run, resume=True, seed=5)

    @pytest.mark.parametrize("run_fixture", ["original_run", "interrupted_overwrite"])
    @pytest.mark.parametrize(
        ("name", "content"),
        [("shapes0.txt", "0 .5 .5 .2 .2"), ("classes.txt", "cat\ndog\nbird"), ("shapes0.jpg", None)],
    )
    def test_resume_rejects_other_data(self, data, request, tmp_path, run_fixture, name, content):
        other_data = shutil.copytree(data, tmp_path / "data")
        if content is None:
            shutil.copy(write_shapes(tmp_path / "more", [99]) / "shapes99.jpg", other_data / name)
        else:
            (other_data / name).write_text(content)
        with pytest.raises(boxwright.BoxwrightError, match="differs from the data"):
            boxwright.train(other_data, request.getfixturevalue(run_fixture), resume=True)
