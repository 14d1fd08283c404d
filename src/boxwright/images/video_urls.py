"""Recognizing stream URLs, and removing their credentials before they are printed or stored."""

import re

STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")
# `pathlib` collapses the two slashes to one. A scheme has at least two letters, unlike a Windows drive.
URL_PATTERN = re.compile(r"\s*(?P<scheme>[a-z][a-z0-9+.-]+):[/\\]+(?P<remainder>.*)", re.IGNORECASE | re.DOTALL)
# The match is greedy, because a password may contain an unescaped "@", "/", "?" or "#".
USER_INFO_PATTERN = re.compile(r"(?<=://).*@", re.DOTALL)
# Many cameras take credentials in the query or the path, as in "?user=admin&pwd=1234".
SECRET_PARAMETER_PATTERN = re.compile(r"((?:pas|pw|token|key|secret|auth|sig|credential)\w*=)[^&]*", re.IGNORECASE)
REDACTED_TEXT = "***"


def normalize_url(text: str) -> str | None:
    """Return `text` as "scheme://..." with a lowercase scheme, or None if it is not a URL."""
    match = URL_PATTERN.fullmatch(text)
    return f"{match['scheme'].lower()}://{match['remainder'].rstrip()}" if match else None


def redact_url(url: str) -> str:
    """Return `url` without its user information and without the values of parameters that are named like secrets."""
    # The parameters go first: an "@" in one would otherwise remove its name and leave the rest of its value.
    without_parameters = SECRET_PARAMETER_PATTERN.sub(
        lambda match: match[1] + REDACTED_TEXT + ("@" if "@" in match[0] else ""), url
    )
    return USER_INFO_PATTERN.sub(f"{REDACTED_TEXT}@", without_parameters)
