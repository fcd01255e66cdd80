"""Streaming zip output, which needs no temporary file and buffers one member at a time."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path


class _StreamBuffer(io.BytesIO):
    """A seekable buffer of a stream's unsent bytes.

    To an unseekable file `zipfile` writes data descriptors, which some extractors reject.
    """

    _sent_byte_count = 0

    def tell(self) -> int:
        return self._sent_byte_count + super().tell()

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        super().seek(
            position - self._sent_byte_count if whence == io.SEEK_SET else position, whence
        )
        return self.tell()

    def take_bytes(self) -> bytes:
        data = self.getvalue()
        self._sent_byte_count += len(data)
        self.truncate(super().seek(0))
        return data


def stream_zip(files: Iterable[tuple[str, Path]]) -> Iterator[bytes]:
    """Yield a zip of (member name, path) `files` in chunks. A deleted file is skipped."""
    buffer = _StreamBuffer()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
        for name, path in files:
            with suppress(FileNotFoundError):
                archive.write(path, name)
                yield buffer.take_bytes()
    yield buffer.take_bytes()
