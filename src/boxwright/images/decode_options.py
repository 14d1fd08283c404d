"""Options that map a scientific image to 8-bit RGB: its page, its channels and its intensity range."""

from collections.abc import Sequence

from msgspec import Struct

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.validation import require_between

MAX_PAGE_NUMBER = 1_000_000
MAX_LEVEL = 1e30  # within the range of float32


class DecodeOptions(Struct, frozen=True):
    """Stored in the model card, so that prediction decodes images as training did."""

    page: int | None = None  # of a multi-page TIFF, from 1
    channels: tuple[int, ...] | None = None  # of a multichannel TIFF, from 1: one as gray, or red, green and blue
    levels: tuple[float, float] | None = None  # the sample values that map to 0 and 255

    @classmethod
    def from_arguments(
        cls, page: int | None, channels: Sequence[int] | None, levels: Sequence[float] | None
    ) -> DecodeOptions:
        """Validate the public API's `page`, `channels` and `levels`."""
        require_between("page", page, 1, MAX_PAGE_NUMBER)
        if channels and (len(channels) not in (1, 3) or min(channels) < 1):
            raise BoxwrightError(
                f"{format_parameter('channels', channels)} is not valid. "
                "Give one channel, or three for red, green and blue, counted from 1."
            )
        if levels and not (len(levels) == 2 and -MAX_LEVEL < levels[0] < levels[1] < MAX_LEVEL):
            raise BoxwrightError(
                f"{format_parameter('levels', levels)} is not valid. "
                f"Give the values of black and white, as in {format_parameter('levels', (0, 4095))}."
            )
        return cls(page, tuple(channels) if channels else None, (levels[0], levels[1]) if levels else None)

    def with_defaults(self, defaults: DecodeOptions) -> DecodeOptions:
        """Return these options with each unset field taken from `defaults`."""
        return DecodeOptions(
            page=self.page or defaults.page,
            channels=self.channels or defaults.channels,
            levels=self.levels or defaults.levels,
        )


DEFAULT_DECODE_OPTIONS = DecodeOptions()
