"""The `boxwright` command: a thin layer over `boxwright.api`."""

import logging
import sys
import warnings

from boxwright.cli.app import app
from boxwright.cli.signals import interrupt_on_termination
from boxwright.errors import BoxwrightError


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        # `sys.stderr` is looked up for each record, because a progress bar redirects it while it is displayed.
        print(prefix + record.getMessage(), file=sys.stderr)


def _configure_logging() -> None:
    # Boxwright reports image problems itself, with the file name.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("tifffile").disabled = True
    log = logging.getLogger("boxwright")
    log.handlers = [_StandardErrorHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)


def main() -> None:
    """Run the command in `sys.argv`. Errors that the user can fix exit with status 1 and no traceback."""
    # OpenVINO imports its model converter if it can. Boxwright never uses it, and it takes 10% of a short command.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    _configure_logging()
    try:
        with interrupt_on_termination():
            app(prog_name="boxwright")
    except BoxwrightError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename or 'A file'}: {error.strerror or error}.")
