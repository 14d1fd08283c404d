"""Resuming, and replacing earlier results."""

import shutil

import pytest

import boxwright
from boxwright import BoxwrightError
from support.output_files import read_results, read_table, read_visible_files, write_images
from support.videos import write_video

IMAGE_NAMES = [f"{index}.jpg" for index in range(6)]


@pytest.fixture
def images(tmp_path):
    return write_images(tmp_path / "images", IMAGE_NAMES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_resume_processes_only_remaining_images(images, out, predict_all, interrupt_predict):
    interrupt_predict(images, 2)
    with (out / "detections.jsonl").open("a") as file:
        file.write('{"image": "trunc')
    assert len(predict_all(images)) == 4
    assert read_results(out) == [detections.to_json() for detections in predict_all(images, out=None)]


def test_resume_repeats_changed_image(images, predict_all, interrupt_predict):
    interrupt_predict(images, 2)
    write_images(images, ["0.jpg"], first_seed=1)
    assert len(predict_all(images)) == 5


def test_resume_restarts_interrupted_video(images, out, tmp_path, predict_all, interrupt_predict):
    video_path = write_video(tmp_path / "clip.mp4", range(6))
    interrupt_predict(video_path, 2)
    interrupt_predict(images, 1)
    predict_all(video_path)
    assert [result.get("frame") for result in read_results(out)] == [None, *range(6)]


def test_predict_refuses_locked_directory(images, out, detector, predict_all):
    running = boxwright.predict(images / "0.jpg", detector, out=out)  # With more, it would still be writing drawings.
    next(running)
    with pytest.raises(BoxwrightError, match="Another run is using"):
        predict_all(images)
    running.close()


def test_predict_refuses_results_of_other_settings(images, predict_all, interrupt_predict):
    interrupt_predict(images, 1)
    with pytest.raises(BoxwrightError, match="another model or threshold"):
        predict_all(images, score=0.9)


def test_repeated_image_replaces_only_its_line(images, out, predict_all):
    predict_all(images)
    predict_all(images / "0.jpg")
    assert sorted(result["image"] for result in read_results(out)) == [str(images / name) for name in IMAGE_NAMES]


@pytest.mark.parametrize("overwrite", [False, True])
def test_interrupted_call_does_not_expose_user_photo(images, out, tmp_path, predict_all, interrupt_predict, overwrite):
    write_images(out, ["IMG_0001.jpg"])
    interrupt_predict(images, 2)
    with pytest.raises(BoxwrightError, match=r"would replace .*IMG_0001\.jpg"):
        predict_all(write_images(tmp_path / "day1", ["IMG_0001.jpg"]), overwrite=overwrite)


@pytest.mark.parametrize("draw", [False, True])
def test_same_relative_path_of_other_file_is_refused(out, tmp_path, monkeypatch, predict_all, draw):
    monkeypatch.chdir(write_images(tmp_path / "day1", ["IMG_0001.jpg"]))
    predict_all(".", csv=True, draw=draw)
    expected = read_visible_files(out)
    monkeypatch.chdir(write_images(tmp_path / "day2", ["IMG_0001.jpg"]))
    with pytest.raises(BoxwrightError, match=r"day2.* would replace those of .*day1"):
        predict_all(".", csv=True, draw=draw)
    assert read_visible_files(out) == expected


def test_same_name_in_other_directory_is_refused(images, tmp_path, predict_all):
    predict_all(images / "0.jpg")
    with pytest.raises(BoxwrightError, match="would replace"):
        predict_all(write_images(tmp_path / "other", ["0.jpg"]))


def test_same_file_from_other_working_directory_replaces_its_line(images, out, monkeypatch, predict_all):
    predict_all(images / "0.jpg")
    monkeypatch.chdir(images)
    predict_all("0.jpg")
    assert [result["image"] for result in read_results(out)] == ["0.jpg"]


def test_results_are_replaceable_after_project_moves(tmp_path, predict_all):
    predict_all(write_images(tmp_path / "old/images", ["a.jpg"]), out=tmp_path / "old/out")
    project = (tmp_path / "old").rename(tmp_path / "new")
    predict_all(project / "images", out=project / "out")
    assert [result["image"] for result in read_results(project / "out")] == [str(project / "images/a.jpg")]


@pytest.mark.parametrize("name", ["0.jpg", "counts.csv", "detections.csv", "detections.jsonl"])
def test_overwrite_refuses_edited_output(images, out, predict_all, name):
    predict_all(images / "0.jpg", csv=True)
    with (out / name).open("ab") as file:
        file.write(b"edited\n")
    with pytest.raises(BoxwrightError, match=f"would replace .*{name}"):
        predict_all(images / "0.jpg", csv=True, overwrite=True)


def test_overwrite_removes_stale_outputs(images, out, predict_all):
    predict_all(images, csv=True, crops=True)
    predict_all(images / "0.jpg", overwrite=True)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["0.jpg", "detections.jsonl"]


def test_overwrite_keeps_user_file_among_crops(images, out, predict_all):
    predict_all(images / "0.jpg", crops=True)
    (out / "0.jpg.crops/notes.txt").write_text("user")
    predict_all(images / "0.jpg", overwrite=True, draw=False)
    assert sorted(read_visible_files(out)) == ["0.jpg.crops/notes.txt", "detections.jsonl"]


@pytest.mark.parametrize("options", [{}, {"overwrite": True, "score": 1}])
def test_interrupted_replacement_keeps_earlier_outputs(images, out, predict_all, interrupt_predict, options):
    predict_all(images, csv=True, crops=True)
    expected = read_visible_files(out)
    interrupt_predict(images, 2, **options)
    assert read_visible_files(out) == expected


def test_interrupted_overwrite_resumes(images, out, predict_all, interrupt_predict):
    predict_all(images)
    interrupt_predict(images, 2, overwrite=True, score=1)
    assert len(predict_all(images, overwrite=True, score=1)) == 4
    assert [result["detections"] for result in read_results(out)] == [[]] * 6
    assert not any(path.is_dir() for path in out.iterdir())


def test_unreadable_image_keeps_earlier_results(images, out, predict_all):
    predict_all(images)
    (images / "0.jpg").write_text("damaged")
    predict_all(images, on_error=lambda error: None)
    assert len(read_results(out)) == 6


def test_overwrite_without_readable_image_keeps_earlier_outputs(images, out, tmp_path, predict_all):
    predict_all(images / "0.jpg", csv=True)
    expected = read_visible_files(out)
    (tmp_path / "broken.jpg").write_text("not an image")
    predict_all(tmp_path / "broken.jpg", overwrite=True, on_error=lambda error: None)
    assert read_visible_files(out) == expected


def test_changed_image_loses_its_stale_crops(images, out, predict_all):
    predict_all(images / "0.jpg", crops=True)
    write_images(images, ["0.jpg"], first_seed=1)
    predict_all(images / "0.jpg")
    assert sorted(read_visible_files(out)) == ["0.jpg", "detections.jsonl"]


def test_adding_tables_keeps_drawings(images, out, predict_all):
    predict_all(images / "0.jpg")
    predict_all(images / "0.jpg", draw=False, csv=True)
    assert (out / "0.jpg").exists()


def test_earlier_tables_follow_added_results(images, out, predict_all):
    predict_all(images / "0.jpg", csv=True)
    predict_all(images / "1.jpg")
    assert len(read_table(out / "counts.csv")) == 2


def test_output_inside_source_is_not_input(images, predict_all):
    predict_all(images, out=images / "out", crops=True)
    assert len(predict_all(images, out=images / "out")) == len(IMAGE_NAMES)


@pytest.mark.parametrize("name", [".", "album"])
def test_predict_refuses_directory_of_input_images(images, predict_all, name):
    write_images(images / "album", ["a.jpg"])
    with pytest.raises(BoxwrightError, match="holds input images"):
        predict_all(images, out=images / name)


def test_same_stem_gets_distinct_drawings(out, tmp_path, predict_all):
    predict_all(write_images(tmp_path / "images", ["a.jpg", "a.png", "a.png.jpg"]))
    assert len(list(out.glob("*.jpg"))) == 3


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_cover_every_image_once(images, out, predict_all, first_index):
    for shard_index in range(first_index, first_index + 4):
        predict_all(images, shard=(shard_index, 4))
    actual = [result["image"] for directory in out.iterdir() for result in read_results(directory)]
    assert sorted(actual) == [str(images / name) for name in IMAGE_NAMES]


def remove_checksums(directory):
    """Leave what version 0.1 wrote."""
    (directory / ".manifest.jsonl").unlink()
    (directory / ".sources.jsonl").unlink()


def test_migration_resumes_interrupted_directory(images, out, predict_all, interrupt_predict):
    interrupt_predict(images, 2)
    remove_checksums(out)
    assert len(predict_all(images)) == 4


def test_migration_proves_drawings_crops_and_tables(images, out, predict_all):
    predict_all(images, csv=True, crops=True)
    remove_checksums(out)
    predict_all(images, overwrite=True, draw=False)
    assert list(read_visible_files(out)) == ["detections.jsonl"]


@pytest.mark.parametrize("name", ["0.jpg", "counts.csv"])
def test_migration_does_not_adopt_replaced_file(images, out, predict_all, name):
    predict_all(images, csv=True)
    remove_checksums(out)
    predict_all(images, out=None)  # Lets the file system's clock advance.
    shutil.copy2(images / "0.jpg", out / name)
    with pytest.raises(BoxwrightError, match=f"would replace .*{name}"):
        predict_all(images, csv=True)
