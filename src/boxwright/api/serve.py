"""`boxwright.serve`"""

import ipaddress
import logging
import socket
from typing import Any

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.validation import require_between, require_extra

log = logging.getLogger(__name__)


def serve(
    model: StrPath | Detector | None = None, *, host: str = "127.0.0.1", port: int = 8000, **load_options: Any
) -> None:
    """Serve `POST /detect` and a demo page until interrupted.

    Port 0 selects any free port. `load_options` are those of `load`.
    """
    require_extra("serve", "fastapi", "uvicorn", "python_multipart")
    require_between("port", port, 0, 65535)
    import uvicorn

    from boxwright.server.app import create_app

    detector = resolve_detector(model, **load_options)
    with _create_listener(host, port) as listener:
        address, bound_port = listener.getsockname()[:2]
        url_host = f"[{host}]" if ":" in host else host
        if ipaddress.ip_address(address).is_loopback:
            # Otherwise a website could reach this server through a browser, by DNS rebinding.
            allowed_hosts = ["localhost", "127.0.0.1", url_host]
        else:
            allowed_hosts = ["*"]
            log.warning("Anyone who can reach %s can use this model. There is no authentication.", host)
        log.info("Serving %s at http://%s:%d", detector, url_host, bound_port)
        config = uvicorn.Config(create_app(detector, allowed_hosts), log_level="warning", access_log=False)
        uvicorn.Server(config).run([listener])


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BoxwrightError(
            f"Cannot listen on {host}:{port}: {error.strerror}. "
            f"Choose another {format_parameter('host')} or {format_parameter('port')}."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
