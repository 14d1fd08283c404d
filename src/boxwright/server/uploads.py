"""Reading an image from a request, within limits on size and time."""

import asyncio
from collections.abc import AsyncGenerator
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import ImmutableMultiDict, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from boxwright.images.files import EncodedImage

MAX_UPLOAD_BYTES = 50 * 2**20
MAX_UPLOAD_PIXELS = 120_000_000
UPLOAD_TIMEOUT_SECONDS = 60  # so that a stalled client releases its queue slot
MAX_FORM_FIELDS = 1000
TOO_LARGE_MESSAGE = f"The upload is over the limit of {MAX_UPLOAD_BYTES // 2**20} MiB."


class Upload(NamedTuple):
    image: EncodedImage
    form_fields: ImmutableMultiDict[str, str]  # without the empty ones, which an HTML form sends for unset inputs


async def read_upload(request: Request) -> Upload:
    """Return the single file of a multipart form, under any field name, or else the request body."""
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise HTTPException(413, TOO_LARGE_MESSAGE)
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return await _read_form(request)
            content = b"".join([chunk async for chunk in _stream_body(request)])
            return Upload(EncodedImage(content, "upload", MAX_UPLOAD_PIXELS), ImmutableMultiDict())
    except (TimeoutError, ClientDisconnect) as error:
        raise HTTPException(408, f"The upload did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds.") from error
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"The form cannot be read: {getattr(error, 'message', error)}") from error


async def _read_form(request: Request) -> Upload:
    form = await MultiPartParser(
        request.headers, _stream_body(request), max_files=1, max_fields=MAX_FORM_FIELDS
    ).parse()
    fields = [(name, value) for name, value in form.multi_items() if isinstance(value, str) and value]
    try:
        for _, file in form.multi_items():
            if isinstance(file, UploadFile):
                image = EncodedImage(await file.read(), file.filename or "upload", MAX_UPLOAD_PIXELS)
                return Upload(image, ImmutableMultiDict(fields))
    finally:
        await form.close()
    raise HTTPException(400, "The form contains no file. Send one, as with curl -F file=@photo.jpg.")


async def _stream_body(request: Request) -> AsyncGenerator[bytes]:
    """Yield the body up to `MAX_UPLOAD_BYTES`. A chunked request has no Content-Length to check."""
    received_bytes = 0
    async for chunk in request.stream():
        received_bytes += len(chunk)
        if received_bytes > MAX_UPLOAD_BYTES:
            raise HTTPException(413, TOO_LARGE_MESSAGE)
        yield chunk
