"""Everything that `predict` writes to its output directory."""

from collections.abc import Generator, Sequence
from pathlib import Path

from boxwright.images.video_live import LiveSource
from boxwright.inference.detections import Detections
from boxwright.inference.outputs import layout
from boxwright.inference.outputs.csv_files import generate_tables, write_rows
from boxwright.inference.outputs.image_files import ImageFileWriter
from boxwright.inference.outputs.result_directory import ResultDirectory
from boxwright.inference.outputs.result_store import Source
from boxwright.inference.pipeline import FilePipeline, detect_live_frames, wait_for_first_frame
from boxwright.output_directory import OutputDirectory


def save_predictions(
    pipeline: FilePipeline,
    output_directory: Path,
    roots: Sequence[Path],
    paths: Sequence[Path],
    *,
    draw: bool,
    crops: bool,
    csv: bool,
    overwrite: bool,
    live_source: LiveSource | None = None,
) -> Generator[Detections]:
    """Validate the output directory now, and return a generator that runs `pipeline` over `paths` and saves it.

    A `live_source` takes the place of `roots` and `paths`.
    """
    detector = pipeline.detector
    has_masks = any(graph.after_nms for graph in detector.card.graphs)
    requested_classes = pipeline.options["classes"]

    def list_output_names(source: Source) -> list[str]:
        names = []
        if draw:
            names.append(layout.get_drawing_name(source.name))
        if has_masks:
            names.append(layout.get_object_map_name(source.name))
        if crops:
            names += layout.list_crop_names(output_directory, source.name)
        return names

    def produce_results(sources: Sequence[Source], directory: OutputDirectory) -> Generator[Detections]:
        return pipeline.detect_and_save_files(sources, ImageFileWriter(directory=directory, draw=draw, crops=crops))

    def write_tables(directory: OutputDirectory) -> None:
        classes = [name for name in detector.classes if requested_classes is None or name in requested_classes]
        for name, rows in generate_tables(directory.path / layout.DETECTIONS_FILE, classes, pipeline.failures).items():
            if csv or directory.is_own_file(name):  # A table of an earlier call must not contradict the new results.
                with directory.open_file(name) as file:
                    write_rows(file, rows)

    # A digest of these values is stored, so their order and keys are fixed. There, [] means all classes and [""] none.
    stored_classes = [] if requested_classes is None else requested_classes or [""]
    stored_options = {**pipeline.options, "classes": stored_classes}
    settings = [detector.card, detector.merge, detector.crop_by_crop, stored_options, pipeline.stride]
    result_directory = ResultDirectory(
        output_directory,
        layout.DETECTIONS_FILE,
        roots,
        paths,
        settings=settings,
        overwrite=overwrite,
        live_source=Source.from_live_source(live_source.name) if live_source else None,
    )
    result_directory.require_replaceable(list_output_names, tables=layout.TABLE_FILES if csv else ())
    if live_source is None:
        return result_directory.save_results(produce_results, write_tables)

    def save_live_results() -> Generator[Detections]:
        results = detect_live_frames(detector, live_source, pipeline.stride, **pipeline.options)
        with wait_for_first_frame(results) as frame_results:

            def produce_live_results(sources: Sequence[Source], directory: OutputDirectory) -> Generator[Detections]:
                writer = ImageFileWriter(directory=directory, draw=draw, crops=crops)
                return writer.save_video(sources[0].name, frame_results)

            yield from result_directory.save_live_results(produce_live_results, write_tables)

    return save_live_results()
