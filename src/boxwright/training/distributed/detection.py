"""Running a detector over many images, sharded across the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from boxwright.inference.detections import Detections
from boxwright.progress import track_progress
from boxwright.training.distributed.process_group import DistributedContext


def detect_distributed[Item](
    distributed: DistributedContext,
    items: Sequence[Item],
    detect: Callable[[Sequence[Item]], Iterable[Detections]],
    description: str,
    should_stop: Callable[[int], bool] = lambda _: False,
) -> list[Detections]:
    """Return the detections of a prefix of `items` on every rank. `map_sharded` describes `should_stop`."""

    def detect_shard(shard: Sequence[Item]) -> Iterator[dict[str, Any]]:
        for detections in track_progress(detect(shard), description, len(shard)):
            yield detections.to_record()

    records = distributed.map_sharded(items, detect_shard, should_stop)
    return [Detections.from_record(record) for record in records]
