"""The parameters of a request, which arrive in its query string or as form fields."""

from typing import Annotated, Any

from fastapi import HTTPException
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from starlette.datastructures import ImmutableMultiDict

from boxwright.errors import format_truncated_list
from boxwright.images.decode_options import DecodeOptions


def _split_at_commas(values: list[str]) -> list[str]:
    return ",".join(values).split(",")


CommaSeparated = BeforeValidator(_split_at_commas)
LIST_PARAMETERS = ("classes", "channels", "levels")


class RequestParameters(BaseModel):
    """An unset parameter defaults to the model's own value."""

    score: float | None = Field(None, ge=0, le=1, description="Minimum score. Default: the model's own.")
    iou: float | None = Field(None, ge=0, le=1, description="IoU above which NMS suppresses the lower-scoring box.")
    classes: list[str] | None = Field(None, description="Keep only this class, by name or index. It may be repeated.")
    page: int | None = Field(None, description="The page of a multi-page TIFF, from 1.")
    channels: Annotated[list[int] | None, CommaSeparated] = Field(
        None, description="One or three channels of a multichannel TIFF, from 1, as in 3,2,1."
    )
    levels: Annotated[list[float] | None, CommaSeparated] = Field(
        None, description="The values of black and white in an image of over 8 bits, as in 0,4095."
    )

    def with_form_fields(self, fields: ImmutableMultiDict[str, str]) -> RequestParameters:
        """Return these parameters, overridden by `fields`."""
        known_names = list(RequestParameters.model_fields)
        unknown_names = [repr(name) for name in fields if name not in known_names]
        if unknown_names:
            message = f"Unknown form field {format_truncated_list(unknown_names)}. Use {', '.join(known_names)}."
            raise HTTPException(400, message)
        values: dict[str, Any] = {
            name: fields.getlist(name) if name in LIST_PARAMETERS else fields[name] for name in fields
        }
        try:
            overrides = RequestParameters.model_validate(values)
        except ValidationError as error:
            details = [{**detail, "loc": ("body", *detail["loc"])} for detail in error.errors(include_url=False)]
            raise RequestValidationError(details) from error
        return self.model_copy(update=overrides.model_dump(exclude_unset=True))

    def get_decode_options(self, defaults: DecodeOptions) -> DecodeOptions:
        """Validate `page`, `channels` and `levels`, and take the unset ones from `defaults`."""
        return DecodeOptions.from_arguments(self.page, self.channels, self.levels).with_defaults(defaults)


def format_request_parameter(name: str, value: object) -> str:
    """A formatter for `errors.use_parameter_formatter`. A client cannot pass the server's command-line flags."""
    if value is ...:
        return f'the "{name}" parameter'
    return f"{name}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"
