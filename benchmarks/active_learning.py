"""Does the ranking of `label` reach the AP of random selection with half the labels?

python benchmarks/active_learning.py ../shared/data/aquarium ../shared/data/bccd

For each seed, a model is trained on a few random images and ranks the rest of the training split. Further models are
trained on those few plus the top of the ranking, or plus random images, and are scored on the validation split.
Every model is the `accurate` head, trained briefly from `voc-accurate` on features that are extracted once.
Each result goes to standard error as soon as it is known: dataset, seed, selection, images, boxes, AP50 and AP.
"""

import argparse
import copy
import sys
from collections import defaultdict

import msgspec
import numpy as np
import torch

import boxwright
from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.evaluation.runner import DEFAULT_MAX_DETECTIONS, EVALUATION_SCORE_THRESHOLD, EvaluationInputs
from boxwright.geometry import Placement
from boxwright.images.transforms import View, compute_scaled_size
from boxwright.inference.postprocessing import PostprocessConfig, select_detections
from boxwright.inference.preprocessing import PreprocessedImage
from boxwright.labeling import ranking
from boxwright.labeling.embeddings import compute_embedding
from boxwright.models import ModelSpec
from boxwright.models.checkpoint import restore_network
from boxwright.nn.network import Network
from boxwright.training.devices.selection import has_fast_bfloat16
from boxwright.training.features.cache import FeatureCache
from boxwright.training.features.extractor import FrozenBackbone
from boxwright.training.initialization import load_initial_checkpoint, rescale_conv_weights
from boxwright.training.loaders.cached_views import CachedViews, extract_views
from boxwright.training.loaders.feature_loader import FeatureLoader
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.recipes.base import HEAD_LR
from boxwright.training.step import TrainingStep
from harness import print_header, print_row

CPU = torch.device("cpu")
BATCH_SIZE = 4


class Experiment:
    """Trains and runs heads on one dataset. Images are indices into the pool, followed by the validation split."""

    def __init__(self, dataset, checkpoint, cache, arguments):
        self.arguments = arguments
        self.cache = cache
        self.class_names = dataset.names
        pool = dataset.split("train")
        pool = [pool[index] for index in np.random.default_rng(0).permutation(len(pool))[: arguments.pool]]
        self.pool_size = len(pool)
        self.samples = resolve_image_sizes([*pool, *dataset.split(arguments.split)])
        self.training_samples = [TrainingSample.from_sample(sample) for sample in self.samples]
        self.card = msgspec.structs.replace(checkpoint.card, classes=dataset.classes, thresholds={})
        torch.manual_seed(0)
        self.network = restore_network(checkpoint, ModelSpec.from_card(self.card))
        rescale_conv_weights(self.network.head)
        self.size_divisor = self.network.backbone.size_divisor
        self.views = extract_views(
            cache,
            self.training_samples,
            view_count=len(self.samples),
            input_size=arguments.size,
            size_divisor=self.size_divisor,
            augmentations=(),
        )

    def train_head(self, indices, seed):
        # The backbone is not run, so an empty module saves copying it.
        network = Network(torch.nn.Identity(), copy.deepcopy(self.network.head))
        selected_views = [self.views[index]._replace(sample_index=position) for position, index in enumerate(indices)]
        views = CachedViews(self.cache, None, selected_views)
        samples = [self.training_samples[index] for index in indices]
        loader = FeatureLoader(views, samples, size_divisor=self.size_divisor, batch_size=BATCH_SIZE, seed=seed)
        torch.manual_seed(seed)
        training_step = TrainingStep(network, CPU, HEAD_LR, bfloat16=has_fast_bfloat16(CPU))
        for step in range(self.arguments.steps):
            progress = step / self.arguments.steps
            training_step.run_step(loader.load_batch(step, progress), step, progress)
        return network.head.eval()

    @torch.no_grad()
    def predict(self, head, index, score):
        """Return an image's detections, and its embedding."""
        pixels, (features,) = self.views.load_features(index)
        feature_map = torch.tensor(features, dtype=torch.float32).permute(2, 0, 1)[None]
        boxes, scores = head.decode_outputs(head(torch.tensor(pixels[None]), feature_map))
        tensors = {CANDIDATE_BOXES: boxes[0].numpy(), CANDIDATE_SCORES: scores[0].numpy()}
        size = self.samples[index].size
        placement = Placement(tuple(np.divide(compute_scaled_size(size, self.arguments.size), size).tolist()))
        config = PostprocessConfig.from_arguments(self.card, score=score, limit=DEFAULT_MAX_DETECTIONS)
        image = PreprocessedImage(View(pixels, placement), size)
        embedding = compute_embedding(tensors[CANDIDATE_SCORES], [feature_map.numpy()], pixels)
        return select_detections(tensors, image, config, tuple(self.class_names)), embedding

    def rank_pool(self, head, labeled_indices, count):
        """Return the first `count` images of the pool in the order of `label`."""
        thresholds = np.array(self.card.get_score_thresholds())
        embeddings = []
        uncertainties = []
        is_empty = []
        for index in range(self.pool_size):
            detections, embedding = self.predict(head, index, ranking.MIN_SCORE_FRACTION * self.card.score)
            embeddings.append(embedding)
            uncertainties.append(ranking.compute_uncertainty(detections, thresholds))
            is_empty.append((detections.scores < self.card.score).all())
        unlabeled = np.setdiff1d(range(self.pool_size), labeled_indices)
        is_empty = np.take(is_empty, unlabeled)
        weights = ranking.impute_empty_uncertainties(np.take(uncertainties, unlabeled), is_empty)
        labeled_embeddings = [embeddings[index] for index in labeled_indices]
        order = ranking.rank_images(
            [embeddings[index] for index in unlabeled], weights, is_empty, labeled_embeddings, count
        )
        return unlabeled[order[:count]].tolist()

    def evaluate_selection(self, indices, seed):
        """Return the number of boxes in the images, and the AP50 and AP of a head that is trained on them."""
        head = self.train_head(indices, seed)
        val_indices = range(self.pool_size, len(self.samples))
        detections = [self.predict(head, index, EVALUATION_SCORE_THRESHOLD)[0] for index in val_indices]
        inputs = EvaluationInputs.from_detections(detections, self.class_names)
        metrics = inputs.compute_metrics(self.samples[self.pool_size :], self.class_names)
        return sum(len(self.samples[index].boxes) for index in indices), metrics["AP50"], metrics["AP"]


def compare_selections(experiment, seed, initial_count, label_count):
    """Return `evaluate_selection`'s results by method and image count. Each selection includes the initial images."""
    random_order = np.random.default_rng(seed).permutation(experiment.pool_size).tolist()
    initial_indices = random_order[:initial_count]
    head = experiment.train_head(initial_indices, seed)
    ranked_indices = experiment.rank_pool(head, initial_indices, label_count - initial_count)
    selections = {("ranked", label_count): initial_indices + ranked_indices}
    for count in (label_count, 2 * label_count):
        selections["random", count] = random_order[:count]
    return {key: experiment.evaluate_selection(indices, seed) for key, indices in selections.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--split", default="val", help="The split to score on.")
    parser.add_argument("--pool", type=int, default=150, help="The number of training images to select from.")
    parser.add_argument("--initial", type=int, default=5, help="The number of images that are labeled before ranking.")
    parser.add_argument("--labels", type=int, default=15, help="The number of labeled images after ranking.")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()

    checkpoint = load_initial_checkpoint("voc-accurate")
    cache = FeatureCache(FrozenBackbone(restore_network(checkpoint).backbone, CPU).extractor)
    print_header("Dataset", "Selection", "Images", "Boxes", "AP50", "AP", "AP50 by seed")
    for path in arguments.data:
        dataset = boxwright.read_dataset(path, lenient=True)
        experiment = Experiment(dataset, checkpoint, cache, arguments)
        results = defaultdict(list)
        for seed in range(arguments.seeds):
            for key, result in compare_selections(experiment, seed, arguments.initial, arguments.labels).items():
                results[key].append(result)
                print(dataset.source.name, f"seed {seed}", *key, *result, file=sys.stderr, flush=True)
        for (method, count), seed_results in results.items():
            box_counts, ap50s, aps = np.transpose(seed_results)
            cells = [f"{values.mean():.3f} ± {values.std(ddof=1):.3f}" for values in (ap50s, aps)]
            ap50_list = " ".join(f"{ap50:.3f}" for ap50 in ap50s)
            print_row(dataset.source.name, method, str(count), f"{box_counts.mean():.0f}", *cells, ap50_list)


if __name__ == "__main__":
    main()
