"""Self-contained HTML pages. Templates escape every value, and a page loads no external resource."""

import base64
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from boxwright.filesystem import escape_surrogates


def _format_number(value: float | None, format_spec: str = ".3f") -> str:
    return "–" if value is None else format(value, format_spec)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("boxwright.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_number": _format_number}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def format_data_url(content: bytes, image_format: str) -> str:
    """Return a URL that embeds an encoded image in a page."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_template(template_name: str, **values: Any) -> bytes:
    """Render a file of `templates/` as UTF-8."""
    return escape_surrogates(_get_environment().get_template(template_name).render(values)).encode()
