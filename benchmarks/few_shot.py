"""Accuracy of a run on every n-th training image of a dataset, measured on a split that the run never sees.

python benchmarks/few_shot.py aquarium --every 9 --split val --minutes 2
"""

import argparse
import json
import logging
import os
import tempfile
from dataclasses import replace

import boxwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--every", type=int, default=9, help="Train on every n-th image, by file name.")
    parser.add_argument("--split", default="val", help="The split to evaluate on.")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--size", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cross-validate", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--option", action="append", default=[], help="NAME=VALUE, as in `boxwright train`.")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("boxwright").setLevel(logging.INFO)

    dataset = boxwright.read_dataset(arguments.data)
    samples = sorted(dataset.split("train"), key=lambda sample: sample.path.name)[:: arguments.every]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["BOXWRIGHT_CACHE"] = f"{directory}/cache"  # Features of an earlier run would be free time.
        detector = boxwright.train(
            replace(dataset, splits={"train": samples}),
            f"{directory}/run",
            minutes=arguments.minutes,
            size=arguments.size,
            seed=arguments.seed,
            cross_validate=arguments.cross_validate,
            options=dict(option.split("=") for option in arguments.option),
            device="cpu",
        )
        metrics = boxwright.evaluate(dataset, detector, split=arguments.split)
    about = detector.card.about
    result = {
        "training_images": about["pictures"],
        "seconds": about["seconds"],
        "epochs": about["epochs"],
        "size": detector.card.views.size,
        "own_AP50": about["scores"]["AP50"],
        "own_threshold": detector.card.score,
        "AP": metrics["AP"],
        "AP50": metrics["AP50"],
        "best_f1": metrics["best_f1"],
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
