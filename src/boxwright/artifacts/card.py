"""The model card: everything needed to run a model's graphs. Every model file, checkpoint and export contains it.

Field names are stored keys and public attributes of `Detector.card`.
"""

from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from boxwright.data.dataset import ObjectClass
from boxwright.errors import BoxwrightError
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.proposals.modes import SearchMode

FORMAT_VERSION = 1  # written unless a record uses a feature of a later version
MAX_FORMAT_VERSION = 2
MAX_INPUT_SIZE = 8192

type InputLength = Annotated[int, Meta(gt=0, le=MAX_INPUT_SIZE)]
type ResizeMode = Literal["letterbox", "fit", "stretch"]
type Precision = Literal["float32", "bfloat16", "int8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision.__value__)


class HubFile(Struct, frozen=True):
    """A file on the Hugging Face hub, pinned by revision and hash."""

    repository: Annotated[str, Meta(pattern=r"^[\w.-]+/[\w.-]+$")]
    revision: Annotated[str, Meta(pattern=r"^[0-9a-f]{40}$")]
    filename: Annotated[str, Meta(pattern=r"^\w[\w.-]*\.safetensors$")]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$")]


class GraphSpec(Struct, frozen=True):
    """One ONNX graph of a model. `inputs` and `outputs` are tensor names."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    precisions: tuple[Precision, ...] = ("float32",)  # those that it may run in
    after_nms: bool = False
    transformer: bool = False  # affects which runtime is fastest
    weights: HubFile | None = None  # set if the weights are external data


class PreprocessConfig(Struct, frozen=True):
    """How an image becomes network input. Sizes are in pixels."""

    size: InputLength  # of the long side
    multiple: InputLength  # size divisor: both sides are padded to a multiple of it
    fixed: bool = False  # The backbone accepts no other size.
    search: SearchMode | None = None  # selective search mode, for external proposals
    proposals: Annotated[int, Meta(ge=0)] = 0  # maximum proposal count
    crop: Annotated[int, Meta(ge=0, le=MAX_INPUT_SIZE)] = 0  # size that proposals are warped to; 0 for no crops
    context: Annotated[float, Meta(ge=0, lt=0.5)] = 0.0  # fraction of a crop outside its proposal, at each edge
    tile: Annotated[int, Meta(ge=0)] = 0  # tile size in the original image; 0 for no tiling
    pyramid: tuple[Annotated[float, Meta(gt=0, le=1)], ...] = ()  # each level's fraction of `size`
    aspects: tuple[Annotated[float, Meta(ge=0.05, le=20)], ...] = (1.0,)  # Each level is stretched for each ratio.
    window: Annotated[int, Meta(ge=0, le=MAX_INPUT_SIZE)] = 0  # window size; smaller levels are padded to it
    crop_stride: Annotated[int, Meta(ge=0)] = 0  # window stride, if the graph also accepts a batch of windows
    resize: ResizeMode = "letterbox"  # "fit" does not pad; "stretch" does not keep the aspect ratio.
    short_side: Annotated[int, Meta(ge=0, le=MAX_INPUT_SIZE)] = 0  # its maximum, with "fit"; 0 for none
    shape: tuple[InputLength, InputLength] | None = None  # (width, height) to resize to; overrides `size`

    def __post_init__(self) -> None:
        if self.resize == "stretch" and self.shape is None:
            raise ValueError("resize='stretch' needs a shape")

    @property
    def min_format_version(self) -> int:
        """The first format version whose readers preprocess an image as this configuration specifies."""
        return 2 if self.resize != "letterbox" or self.shape else 1


class ModelSource(Struct, frozen=True):
    """The origin of an imported model."""

    name: str  # hub id, or the name of a file or directory
    revision: str  # hub commit, or "sha256:" and the digest of the weights
    license: str  # as the source states it, or "unknown"


class DataProvenance(Struct, frozen=True):
    """Content hashes of the model's training and validation images, with which evaluation detects leakage."""

    trained_on: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    held_out_name: str = ""


class ModelCard(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    family: str
    preset: str = ""
    backbone: str = ""
    options: dict[str, Any] = {}  # family-specific
    classes: tuple[ObjectClass, ...]
    views: PreprocessConfig
    imaging: DecodeOptions = DEFAULT_DECODE_OPTIONS
    score: float = 0.3  # default score threshold
    thresholds: dict[str, float] = {}  # per-class score thresholds, which override `score`
    iou: float = 0.6  # NMS threshold
    voting_iou: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # of box voting after NMS; 0 for none
    graphs: tuple[GraphSpec, ...] = ()
    about: dict[str, Any] = {}  # informational: dataset, license terms, command, metrics
    exposure: DataProvenance = DataProvenance()
    source: ModelSource | None = None  # set if the model was imported

    def __post_init__(self) -> None:
        min_version = 2 if self.voting_iou else self.views.min_format_version
        force_setattr(self, "format_version", max(self.format_version, min_version))

    @property
    def names(self) -> list[str]:
        """The class names, in label order."""
        return [object_class.name for object_class in self.classes]

    def get_score_thresholds(self) -> list[float]:
        """Return each class's score threshold, in label order."""
        return [self.thresholds.get(name, self.score) for name in self.names]


class _VersionHeader(Struct):
    format_version: int


def decode_versioned_json[Record](text: bytes | str, record_type: type[Record], origin: object) -> Record:
    """Decode a saved record, rejecting a later format version before its fields can be misread.

    `origin` names the record in error messages.
    """
    try:
        version = msgspec.json.decode(text, type=_VersionHeader).format_version
        if version > MAX_FORMAT_VERSION:
            raise BoxwrightError(
                f"{origin} has format version {version}; this release reads {MAX_FORMAT_VERSION}. Upgrade Boxwright."
            )
        return msgspec.json.decode(text, type=record_type)
    except msgspec.DecodeError as error:
        raise BoxwrightError(f"{origin} is damaged: {error}.") from error


def encode_indented_json(record: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n"
