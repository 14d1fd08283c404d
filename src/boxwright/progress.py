"""Progress reporting: a live bar on standard error in a terminal or notebook, and periodic log lines otherwise."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from boxwright.filesystem import escape_surrogates

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 20


@contextmanager
def open_progress_bar(title: str, start: float = 0.0) -> Iterator[Callable[[float, str], None]]:
    """Yield `update_progress(completed_fraction, status_text)`. `start` is the fraction completed before resuming."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    title = escape_surrogates(title)
    console = Console(stderr=True)
    is_live = (console.is_terminal or console.is_jupyter) and log.isEnabledFor(logging.WARNING)
    columns = (
        TextColumn(title.replace("{", "{{").replace("}", "}}"), markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
    )
    start_time = monotonic()
    last_log_time = start_time
    with Progress(
        *columns, console=console, transient=True, disable=not is_live, redirect_stdout=False, refresh_per_second=4
    ) as progress_bar:
        task = progress_bar.add_task("", total=1)

        def update_progress(completed_fraction: float, status_text: str) -> None:
            nonlocal last_log_time
            now = monotonic()
            remaining_fraction = max(1 - completed_fraction, 0)
            remaining_seconds = (now - start_time) * remaining_fraction / max(completed_fraction - start, 1e-3)
            description = f"{timedelta(seconds=round(remaining_seconds))} left  {status_text}"
            progress_bar.update(task, completed=completed_fraction, description=description)
            if not is_live and now - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = now
                log.info("%s %3.0f%%  %s", title, 100 * completed_fraction, description)

        yield update_progress


def track_progress[Item](items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    """Yield `items`, of which there are `total`, while reporting progress."""
    with open_progress_bar(title) as update_progress:
        for completed_count, item in enumerate(items, 1):
            update_progress(completed_count / total, "")
            yield item
