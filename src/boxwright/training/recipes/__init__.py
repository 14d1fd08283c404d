"""The family-specific training procedures. `Family.recipe` is a key of `RECIPES`."""

from collections.abc import Callable
from typing import Any

from boxwright.training.recipes.base import Recipe
from boxwright.training.recipes.fast_rcnn import FastRcnnRecipe
from boxwright.training.recipes.full_image import FullImageRecipe
from boxwright.training.recipes.grid import GridRecipe
from boxwright.training.recipes.rcnn import RcnnRecipe
from boxwright.training.recipes.sliding_window import SlidingWindowRecipe

# Each is constructed from the head of a family that names it.
RECIPES: dict[str, Callable[[Any], Recipe]] = {
    "full_image": FullImageRecipe,
    "grid": GridRecipe,
    "fast_rcnn": FastRcnnRecipe,
    "rcnn": RcnnRecipe,
    "sliding_window": SlidingWindowRecipe,
}
CROSS_VALIDATED_RECIPES = ("full_image", "grid")  # those that can train on cached features and have no linear stage
