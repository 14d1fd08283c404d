"""The HTTP API of one detector. It never reads a path or URL on behalf of a client."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from PIL import Image
from starlette.middleware.trustedhost import TrustedHostMiddleware

from boxwright.errors import BoxwrightError, TooLargeError, use_parameter_formatter
from boxwright.images.colors import PALETTE_SIZE, get_class_color
from boxwright.images.decoding import decode_image
from boxwright.images.discovery import IMAGE_SUFFIXES
from boxwright.images.drawing import encode_image
from boxwright.images.files import EncodedImage
from boxwright.images.transforms import letterbox_image
from boxwright.inference.backends.session_pool import get_request_thread_count
from boxwright.inference.detector import Detector
from boxwright.report.rendering import render_template
from boxwright.server.parameters import RequestParameters, format_request_parameter
from boxwright.server.uploads import MAX_UPLOAD_BYTES, MAX_UPLOAD_PIXELS, read_upload

type UploadHandler = Callable[[Detector, EncodedImage, RequestParameters], bytes]

MAX_PENDING_REQUESTS = 32
PREVIEW_LONG_SIDE = 1600
BINARY_SCHEMA = {"type": "string", "format": "binary"}
FORM_PROPERTIES = {"file": BINARY_SCHEMA, **RequestParameters.model_json_schema()["properties"]}
REQUEST_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {"schema": {"type": "object", "properties": FORM_PROPERTIES, "required": ["file"]}},
        "application/octet-stream": {"schema": BINARY_SCHEMA},
    },
}
EXAMPLE_RESPONSE = {
    "image": "photo.jpg",
    "width": 640,
    "height": 480,
    "detections": [{"label": "cat", "score": 0.93, "box": [12.5, 40.0, 300.2, 411.8]}],
}
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "Boxes are x1, y1, x2, y2 in pixels of the upright image.",
        "content": {"application/json": {"example": EXAMPLE_RESPONSE}},
    },
    400: {"description": "The upload is not a readable image, or a class, page, channel or form field is unknown."},
    413: {
        "description": f"The upload is over {MAX_UPLOAD_BYTES // 2**20} MiB or {MAX_UPLOAD_PIXELS // 10**6} megapixels."
    },
    422: {"description": "A parameter is out of range."},
    503: {"description": "Too many requests are pending. Try again."},
}


def create_app(
    detector: Detector, allowed_hosts: Sequence[str] = ("*",), max_pending_requests: int = MAX_PENDING_REQUESTS
) -> FastAPI:
    """Return the application. It rejects a request whose Host header is not in `allowed_hosts`."""
    # FastAPI's own documentation page would load its scripts from another site.
    app = FastAPI(
        title="Boxwright",
        version=version("boxwright"),
        docs_url=None,
        redoc_url=None,
        lifespan=_use_request_parameter_names,
    )
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=list(allowed_hosts))
    model_name = Path(detector.name).name
    executor = ThreadPoolExecutor(get_request_thread_count())
    pending_count = 0

    async def process_upload(request: Request, query: RequestParameters, handler: UploadHandler) -> bytes:
        """Read the upload and run `handler` on a worker thread, within the limit on pending requests."""
        nonlocal pending_count
        if pending_count >= max_pending_requests:
            message = f"The server is at its limit of {max_pending_requests} pending requests. Try again."
            raise HTTPException(503, message, {"Retry-After": "1"})
        pending_count += 1
        try:
            image, form_fields = await read_upload(request)
            parameters = query.with_form_fields(form_fields)
            return await asyncio.wrap_future(executor.submit(handler, detector, image, parameters))
        except BoxwrightError as error:
            raise HTTPException(413 if isinstance(error, TooLargeError) else 400, str(error)) from error
        finally:
            pending_count -= 1

    # Generated clients take their method names from the operation ids, so those are fixed.
    @app.post(
        "/detect",
        summary="Detect",
        operation_id="detect_detect_post",
        responses=RESPONSES,
        openapi_extra={"requestBody": REQUEST_BODY},
    )
    async def detect_objects(request: Request, query: Annotated[RequestParameters, Query()]) -> Response:
        """Detect objects in one image, sent as a form's file or as the body. The response is as from predict.

        Each parameter may be in the query string or a form field, which takes precedence.
        """
        return Response(await process_upload(request, query, _encode_detections), media_type="application/json")

    @app.post("/preview", include_in_schema=False)
    async def render_preview(request: Request, query: Annotated[RequestParameters, Query()]) -> Response:
        return Response(await process_upload(request, query, _encode_preview), media_type="image/jpeg")

    @app.get("/health", summary="Health", operation_id="health_health_get")
    async def get_health() -> dict[str, Any]:
        """Return the status, the model, its classes and the number of pending requests."""
        return {"status": "ok", "model": model_name, "classes": detector.classes, "waiting": pending_count}

    @app.get("/", include_in_schema=False)
    async def render_demo_page() -> HTMLResponse:
        colors = [f"rgb{get_class_color(label)}" for label in range(PALETTE_SIZE)]
        page = render_template(
            "detect.html",
            title=model_name,
            card=detector.card,
            colors=colors,
            max_upload_bytes=MAX_UPLOAD_BYTES,
            image_suffixes=sorted(IMAGE_SUFFIXES),
        )
        return HTMLResponse(page)

    @app.get("/docs", include_in_schema=False)
    async def render_docs_page(request: Request) -> HTMLResponse:
        return HTMLResponse(render_template("docs.html", title="HTTP API", api=app.openapi(), address=request.base_url))

    return app


@asynccontextmanager
async def _use_request_parameter_names(app: FastAPI) -> AsyncIterator[None]:
    with use_parameter_formatter(format_request_parameter):
        yield


def _encode_detections(detector: Detector, image: EncodedImage, parameters: RequestParameters) -> bytes:
    detector = detector.replace_card(imaging=parameters.get_decode_options(detector.card.imaging))
    detections = detector(image, score=parameters.score, iou=parameters.iou, classes=parameters.classes)
    return msgspec.json.encode(detections.to_json())


def _encode_preview(detector: Detector, image: EncodedImage, parameters: RequestParameters) -> bytes:
    """Return the detector's input as a JPEG. Browsers lack TIFF and HEIC, and ignore some EXIF orientations."""
    decoded = decode_image(image, PREVIEW_LONG_SIDE, parameters.get_decode_options(detector.card.imaging))
    view = letterbox_image(decoded, min(max(decoded.size), PREVIEW_LONG_SIDE), 1)
    return encode_image(Image.fromarray(view.pixels), ".jpg")
