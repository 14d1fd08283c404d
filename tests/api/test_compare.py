import json

import pytest
from PIL import Image

import boxwright
from boxwright.api.compare import GALLERY_FILE, OUTPUT_FILES, PLOT_FILE
from boxwright.cli.commands.train import OTHER_FAMILIES
from boxwright.models import FAMILIES
from boxwright.report import plots
from support.shapes import write_shapes

pytestmark = pytest.mark.usefixtures("float32_training")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data"), range(6))


@pytest.fixture(scope="module")
def comparison(data, tmp_path_factory):
    """The output directory, the rows, and the figures that were plotted."""
    directory = tmp_path_factory.mktemp("comparison")
    figures = []

    def record_figure(plot):
        return lambda values: figures.append(plot(values)) or figures[-1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("plot_accuracy_against_latency", "plot_detection_gallery"):
            patch.setattr(plots, name, record_figure(getattr(plots, name)))
        rows = boxwright.compare(data, directory, minutes=0.02, families=["yolo-grid"], preset="fast")
    return directory, rows, figures


@pytest.mark.slow
def test_compare_plots_each_family(comparison):
    directory, _, (plot, gallery) = comparison
    assert [points.get_label() for points in plot.axes[0].collections] == ["yolo-grid"]
    assert sum(len(axes.images) for axes in gallery.axes) == 1  # one family and one validation image
    assert [Image.open(directory / name).format for name in (PLOT_FILE, GALLERY_FILE)] == ["PNG", "JPEG"]


@pytest.mark.slow
@pytest.mark.extended
def test_compare_command_resumes_and_adds_a_family(run_cli, data, comparison):
    directory, first_rows, _ = comparison
    model_path = directory / "yolo-grid/model.boxwright"
    modification_time = model_path.stat().st_mtime_ns
    options = ["--minutes", 0.02, "--preset", "fast", "--out", directory, "--json"]
    rows = json.loads(run_cli("compare", data, "--families", "yolo-grid", "localizer", *options).stdout)
    assert rows[0] == first_rows[0]
    assert model_path.stat().st_mtime_ns == modification_time
    assert rows[1]["family"] == "localizer"
    assert rows[1]["milliseconds"] > 0
    assert len((directory / "comparison.md").read_text().splitlines()) == 4


@pytest.mark.parametrize("name", OUTPUT_FILES)
def test_compare_refuses_a_user_file_before_training(data, tmp_path, name):
    (tmp_path / name).write_text("the user's")
    with pytest.raises(boxwright.BoxwrightError, match=name):
        boxwright.compare(data, tmp_path, minutes=1)
    assert (tmp_path / name).read_text() == "the user's"


def test_compare_names_itself_for_an_unknown_keyword(tmp_path):
    with pytest.raises(TypeError, match=r"^compare\(\) got .* 'sede'"):
        boxwright.compare("data", tmp_path, minutes=1, sede=3)


def test_command_help_lists_every_family():
    assert {"yolo", *OTHER_FAMILIES.replace(" or ", ", ").split(", ")} == FAMILIES.keys()
