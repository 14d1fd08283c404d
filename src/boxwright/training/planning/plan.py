"""The training plan, as stored in `run.json`."""

from msgspec import Struct, field

FOLD_STAGE = "fold"  # like the head stage, without the images of one fold
HEAD_STAGE = "head"  # gradient descent on the head, with cached backbone features
NETWORK_STAGE = "network"  # gradient descent on the backbone and the head, with images
SVM_STAGE = "svms"  # one linear SVM per class, on region features
RIDGE_STAGE = "boxes"  # ridge regression of box deltas, on region features


class StagePlan(Struct, frozen=True, kw_only=True):
    name: str
    # Exact for a budget in epochs, an estimate for a budget in minutes, and 0 for a linear stage.
    step_count: int = field(name="steps")
    # Since the start of the command. None for a budget in epochs. Stages with the same deadline divide the time that
    # remains in proportion to their step counts.
    deadline_seconds: float | None = field(name="until")


class TrainingPlan(Struct, frozen=True, kw_only=True):
    """The choices that depend on the data, the machine and the budget. Sizes are in pixels."""

    size: int  # long side of an input image
    canvas: tuple[int, int]  # (width, height) of a training view, which may be a crop
    batch_size: int  # over all processes
    bfloat16: bool
    cached_view_count: int = field(name="cached_views", default=0)  # over all images; 0 if features are not cached
    val_count: int = field(name="validated")  # inputs (images or tiles) that the final metrics are computed on
    stages: tuple[StagePlan, ...]
    crop_size: int = field(name="crop", default=0)  # of R-CNN's warped proposals
    proposal_count: int = field(name="proposals", default=0)  # from selective search, per image at prediction
    pyramid: tuple[float, ...] = ()  # as in `PreprocessConfig`
    aspects: tuple[float, ...] = (1.0,)  # as in `PreprocessConfig`
    has_validation_curve: bool = False

    @property
    def fold_count(self) -> int:
        return sum(stage.name == FOLD_STAGE for stage in self.stages)

    @property
    def has_gradient_stage(self) -> bool:
        return any(stage.step_count for stage in self.stages)

    def format_summary(self) -> str:
        """Describe the plan in one line, for the log."""
        quantities = {
            "px": self.size,
            "px crops": self.crop_size,
            "proposals": self.proposal_count,
            "cached views": self.cached_view_count,
            "pyramid levels": len(self.pyramid) * len(self.aspects),
        }
        phrases = [f"{value} {unit}" for unit, value in quantities.items() if value]
        if self.fold_count:
            phrases.append(f"{self.fold_count} folds")
        for stage in self.stages[self.fold_count :]:
            if not stage.step_count:
                phrases.append(f"then the {stage.name}")
            elif stage.deadline_seconds:
                phrases.append(f"about {stage.step_count} steps for the {stage.name}")
            else:
                phrases.append(f"{stage.step_count} steps for the {stage.name}")
        return ", ".join(phrases)
