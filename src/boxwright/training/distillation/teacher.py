"""A trained model that supplies a student with pseudo-labels and with features to distill."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import tee
from pathlib import Path

from boxwright.artifacts.bundled import resolve_model_path
from boxwright.data.dataset import map_class_indices
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.grouping import find_groups
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.geometry import Placement
from boxwright.images.discovery import find_images
from boxwright.images.transforms import letterbox_image
from boxwright.inference.backends.selection import select_backend
from boxwright.inference.loading import create_detector, read_model
from boxwright.labeling.pseudo_labels import create_pseudo_labeled_sample
from boxwright.models.onnx_export import BACKBONE_GRAPH_NAME
from boxwright.progress import track_progress
from boxwright.training.distillation.feature_distillation import TeacherFeatureMap, TeacherFeatures
from boxwright.training.distributed.detection import detect_distributed
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.features.cache import FeatureCache
from boxwright.training.features.extractor import create_cpu_extractor
from boxwright.training.loaders.sample import TrainingSample

log = logging.getLogger(__name__)

# Detections that score between this fraction of the teacher's threshold and the threshold itself are ignored.
LOW_CONFIDENCE_FRACTION = 0.6


class Teacher:
    """The teacher model at `name`, which is a path or the name of a bundled model."""

    def __init__(self, name: str, distributed: DistributedContext) -> None:
        self.name = name
        self._distributed = distributed
        self._model = read_model(resolve_model_path(name))
        self.card = self._model.card
        self._backbone_graph = next((graph for graph in self.card.graphs if graph.name == BACKBONE_GRAPH_NAME), None)

    @property
    def has_features(self) -> bool:
        """Whether the model has a separate backbone graph, whose output can be distilled."""
        return self._backbone_graph is not None

    def generate_pseudo_labels(
        self,
        directory: str,
        class_names: Sequence[str],
        labeled_paths: Collection[Path],
        is_deadline_exceeded: Callable[[], bool],
    ) -> list[TrainingSample]:
        """Label the images in `directory` until the deadline, with labels that index `class_names`.

        Duplicates of `labeled_paths` are skipped, so that no validation image enters training.
        """
        unknown_names = [name for name in class_names if name not in self.card.names]
        if unknown_names:
            raise BoxwrightError(
                f"{format_parameter('teacher', self.name)} cannot label {format_truncated_list(unknown_names)}. "
                "Train it on the same classes."
            )
        unlabeled_paths = find_images([directory])
        paths = self._exclude_duplicates(unlabeled_paths, labeled_paths)
        detector = create_detector(self._model, self.name)
        detect = partial(detector.stream, score=LOW_CONFIDENCE_FRACTION * self.card.score)
        predictions = detect_distributed(
            self._distributed, paths, detect, "Generating pseudo-labels", lambda _: is_deadline_exceeded()
        )

        class_indices = map_class_indices(self.card.names, class_names)
        samples = []
        for path, all_detections in zip(paths, predictions, strict=False):
            detections = all_detections[class_indices[all_detections.labels] >= 0]
            sample = create_pseudo_labeled_sample(detections, path).map_classes(class_indices)
            sample = sample.with_decode_options(self.card.imaging)
            samples.append(TrainingSample(sample=sample, ignore=detections.scores < self.card.score))
        log.info("The teacher labeled %d of the %d images in %s.", len(samples), len(unlabeled_paths), directory)
        return samples

    def extract_features(
        self, samples: Sequence[TrainingSample], is_deadline_exceeded: Callable[[], bool]
    ) -> TeacherFeatures:
        """Compute the distillation targets of the samples, in order, until the deadline."""
        return TeacherFeatures(self._stream_feature_maps(samples, is_deadline_exceeded), self._distributed)

    def _exclude_duplicates(self, unlabeled_paths: Sequence[Path], labeled_paths: Collection[Path]) -> list[Path]:
        paths = [*labeled_paths, *unlabeled_paths]
        groups = find_groups(paths, [compute_content_hash(path) for path in paths], None, self.card.imaging)
        labeled_groups = set(groups[: len(labeled_paths)])
        unlabeled_groups = groups[len(labeled_paths) :]
        return [
            path for path, group in zip(unlabeled_paths, unlabeled_groups, strict=True) if group not in labeled_groups
        ]

    def _stream_feature_maps(
        self, samples: Sequence[TrainingSample], is_deadline_exceeded: Callable[[], bool]
    ) -> Iterator[TeacherFeatureMap]:
        """Yield the last feature level of each sample. The teacher's own training has usually cached them."""
        graph = self._backbone_graph
        assert graph
        extractor = create_cpu_extractor(self._model.graphs, graph, select_backend(graph))
        cache = FeatureCache(extractor, max_memory_bytes=0)
        input_size = self.card.views.size
        views, views_to_extract = tee(
            letterbox_image(sample.decode_image(input_size), input_size, self.card.views.multiple) for sample in samples
        )
        entries = cache.stream_entries(view.pixels for view in views_to_extract)
        entries = track_progress(entries, "Extracting teacher features", len(samples))
        for view, (_, entry) in zip(views, entries, strict=True):
            features = entry.features[-1]
            cells_per_pixel = features.shape[1] / view.pixels.shape[1]
            scale_x, scale_y = view.placement.scale
            yield TeacherFeatureMap(features, Placement((scale_x * cells_per_pixel, scale_y * cells_per_pixel)))
            if is_deadline_exceeded():
                return
