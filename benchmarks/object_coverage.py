"""The fraction of the training objects that each family's default plan can represent. See docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path
from statistics import fmean

import boxwright
from boxwright.training.loaders.sample import TrainingSample
from harness import print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.object_coverage import compute_class_coverage, count_input_pixels, plan_detector

FAMILY_NAMES = ("sliding-window", "overfeat", "yolo-grid", "faster-rcnn")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path)
    print_header("Dataset", "Family", "Preset", "Size", "Megapixels", "Mean over classes", "Worst class")
    for path in parser.parse_args().datasets:
        samples = [TrainingSample.from_sample(sample) for sample in boxwright.read_dataset(path).split("train")]
        for family in FAMILY_NAMES:
            detector = plan_detector(samples, family)
            megapixels = fmean(count_input_pixels(detector.plan, sample.size) for sample in samples) / 1e6
            fractions = compute_class_coverage(detector, samples).values()
            print_row(
                path.name, family, detector.preset, detector.plan.size, megapixels, fmean(fractions), min(fractions)
            )


if __name__ == "__main__":
    main()
