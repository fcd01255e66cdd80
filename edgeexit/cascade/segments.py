"""Running a bundle's ONNX segments to get the tensors that each one reads and writes."""

from collections.abc import Iterable, Iterator

from edgeexit.data.images import ImageArray
from edgeexit.engines.base import Buffers
from edgeexit.runtime.executor import SegmentExecutor


def compute_segment_tensors(
    executor: SegmentExecutor, segment_index: int, images: Iterable[ImageArray]
) -> Iterator[tuple[Buffers, Buffers]]:
    """Yield copies of what a segment reads and writes, for each image."""
    cache, segment = executor.acquire_cache(), executor.manifest.segments[segment_index]
    for image in images:
        for index in range(segment_index + 1):
            cache.run_segment(index, image)
        yield (
            {name: cache.tensors[name].copy() for name in segment.reads},
            {tensor.name: cache.tensors[tensor.name].copy() for tensor in segment.writes},
        )
    executor.release_cache(cache)
