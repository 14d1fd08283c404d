"""Rendering one line of text in any script, with the fonts that are installed on the system."""

import logging
import math
import os
import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from boxwright.filesystem import escape_surrogates

log = logging.getLogger(__name__)

FONT_DIRECTORIES = (
    *("~/.local/share/fonts", "~/.fonts", "/usr/local/share/fonts", "/usr/share/fonts"),
    *("~/Library/Fonts", "/Library/Fonts", "/System/Library/Fonts"),
    *("$LOCALAPPDATA/Microsoft/Windows/Fonts", "$WINDIR/Fonts"),
)
FONT_SUFFIXES = (".ttf", ".otf", ".ttc")
PREFERRED_FONT_PATTERN = re.compile(r"sans|arial|segoe|helvetica|gothic", re.IGNORECASE)
# Styled faces, and fonts whose glyphs are only placeholders or bitmaps of code points.
LOW_PRIORITY_FONT_PATTERN = re.compile(r"bold|italic|oblique|light|thin|black|mono|unifont", re.IGNORECASE)
PLACEHOLDER_FONT_NAME = "LastResort"  # macOS: it maps every character to a symbol for its Unicode block.
NONCHARACTER = "\U0010ffff"  # in no font, so it renders as the missing-glyph symbol
PROBE_FONT_SIZE = 16

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@lru_cache(maxsize=64)
def load_font(size: int, path: Path | None = None) -> Font:
    """Return the font at `path`, or Pillow's built-in font, which has only Latin letters."""
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


def measure_text(text: str, font_size: int) -> tuple[int, int]:
    """Return the (width, height) in pixels of the mask that `render_text` returns."""
    runs = _split_into_runs(text)
    width = sum(load_font(font_size, path).getlength(run) for path, run in runs)
    # Other scripts have marks above and below the extent of Latin letters.
    return math.ceil(width) + 1, round(font_size * (1.2 if text.isascii() else 1.5))


def render_text(text: str, font_size: int) -> Image.Image:
    """Return a mask of one line of text. A character that no installed font has is written as its code point."""
    mask = Image.new("L", measure_text(text, font_size))
    draw = ImageDraw.Draw(mask)
    baseline = round(mask.height / 2 + font_size / 3)
    left = 0.0
    for path, run in _split_into_runs(text):
        font = load_font(font_size, path)
        draw.text((left, baseline), run, fill=255, font=font, anchor="ls")
        left += font.getlength(run)
    return mask


def _split_into_runs(text: str) -> list[tuple[Path | None, str]]:
    """Return (font path, substring) pairs. A run keeps its font for as long as it can, so that shaping works."""
    text = unicodedata.normalize("NFC", " ".join(escape_surrogates(text).split()))
    if text.isascii():
        return [(None, text)]
    runs: list[tuple[Path | None, str]] = []
    for character in text:
        path = runs[-1][0] if runs else None
        if not (path and _has_glyph(path, character)):
            path = _find_font(character)
        substring = character
        if not path and not character.isascii():
            _warn_of_missing_font()
            substring = character.encode("ascii", "backslashreplace").decode()
        if runs and runs[-1][0] == path:
            substring = runs.pop()[1] + substring
        runs.append((path, substring))
    return runs


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "No installed font has some characters of a caption, so their code points are drawn instead. "
        "Install a font for that script (on Debian: fonts-noto)."
    )


@lru_cache(maxsize=4096)
def _find_font(character: str) -> Path | None:
    return next((path for path in _list_system_fonts() if _has_glyph(path, character)), None)


@lru_cache(maxsize=4096)
def _has_glyph(path: Path, character: str) -> bool:
    try:
        font = load_font(PROBE_FONT_SIZE, path)
        return character == " " or bytes(font.getmask(character)) != bytes(font.getmask(NONCHARACTER))
    except OSError:  # The file is unreadable, or a bitmap font without this size.
        return False


@cache
def _list_system_fonts() -> list[Path]:
    """Return the installed font files, regular sans-serif faces first."""
    directories = [Path(os.path.expandvars(os.path.expanduser(name))) for name in FONT_DIRECTORIES]  # noqa: PTH111
    paths = [
        path
        for directory in directories
        for path in directory.rglob("*")
        if path.suffix.lower() in FONT_SUFFIXES and path.stem != PLACEHOLDER_FONT_NAME
    ]
    return sorted(paths, key=_get_font_priority)


def _get_font_priority(path: Path) -> tuple[bool, bool, int, Path]:
    name = path.stem
    return bool(LOW_PRIORITY_FONT_PATTERN.search(name)), not PREFERRED_FONT_PATTERN.search(name), len(name), path
