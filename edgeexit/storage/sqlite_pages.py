"""Reading rows from an SQLite file's leaf pages, without its header, schema or interior pages.

SQLite reaches a row only through all three, so one bad page can hide a whole table from it.
The format is described at https://www.sqlite.org/fileformat2.html.
"""

import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

_DEFAULT_PAGE_BYTES = 4096
_VALID_PAGE_BYTES = {2**power for power in range(9, 16)}
_TABLE_LEAF = b"\x0d"
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
_FLOAT = 7
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_MAX_PAYLOAD_BYTES = 1_000_000
_PARSE_ERRORS = (IndexError, ValueError, struct.error)


def scan_rows(path: Path) -> Iterator[tuple[int, list[Any]]]:
    """Yield (rowid, columns) for each parseable row of any table; a table's are in rowid order."""
    with ExitStack() as stack:
        pages = _PageReader(stack.enter_context(path.open("rb")), path.stat().st_size)
        with suppress(FileNotFoundError):
            pages.apply_wal(stack.enter_context(Path(f"{path}-wal").open("rb")))
        leaves = [
            (first_row[0], number)
            for number in pages.list_page_numbers()
            if (first_row := next(_parse_leaf(pages, number), None))
        ]
        for _, number in sorted(leaves):
            yield from _parse_leaf(pages, number)


class _PageReader:
    def __init__(self, file: BinaryIO, file_bytes: int) -> None:
        self._file = file
        header = _read_at(file, 0, 18)
        page_bytes = int.from_bytes(header[16:])
        is_valid = header.startswith(b"SQLite format 3\0") and page_bytes in _VALID_PAGE_BYTES
        self.page_bytes = page_bytes if is_valid else _DEFAULT_PAGE_BYTES
        self._file_page_count = self._page_count = -(-file_bytes // self.page_bytes)
        self._wal_pages: dict[int, tuple[BinaryIO, int]] = {}

    def apply_wal(self, wal: BinaryIO) -> None:
        """Prefer the pages of the transactions that are committed in the write-ahead log."""
        salt = _read_at(wal, 16, 8)
        offset, uncommitted = _WAL_HEADER_BYTES, {}
        # A frame with another salt is left over from before the last checkpoint.
        while salt and (header := _read_at(wal, offset, _FRAME_HEADER_BYTES))[8:16] == salt:
            number, page_count = struct.unpack_from(">II", header)
            uncommitted[number] = wal, offset + _FRAME_HEADER_BYTES
            offset += _FRAME_HEADER_BYTES + self.page_bytes
            if page_count:  # Only a transaction's last frame has it.
                self._wal_pages |= uncommitted
                self._page_count, uncommitted = page_count, {}

    def list_page_numbers(self) -> list[int]:
        """Leave out page 1, which holds the schema, and the stale pages of a file that shrank."""
        numbers = {*range(self._file_page_count + 1), *self._wal_pages}
        return [number for number in numbers if 1 < number <= self._page_count]

    def read_page(self, number: int) -> bytes:
        file, offset = self._wal_pages.get(number, (self._file, (number - 1) * self.page_bytes))
        return _read_at(file, offset, self.page_bytes)


def _read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    try:
        file.seek(offset)
        return file.read(size)
    except OSError:  # A bad sector costs only its own page.
        return b""


def _parse_leaf(pages: _PageReader, number: int) -> Iterator[tuple[int, list[Any]]]:
    page = pages.read_page(number)
    if not page.startswith(_TABLE_LEAF):
        return
    pointers_end = min(8 + 2 * int.from_bytes(page[3:5]), len(page) - 1)
    for pointer in range(8, pointers_end, 2):
        try:
            payload_bytes, offset = _parse_varint(page, int.from_bytes(page[pointer : pointer + 2]))
            rowid, offset = _parse_varint(page, offset)
            columns = _parse_record(_read_payload(pages, page, offset, payload_bytes))
        except _PARSE_ERRORS:
            continue
        yield rowid, columns


def _read_payload(pages: _PageReader, page: bytes, offset: int, payload_bytes: int) -> bytes:
    """Return a cell's payload, with the part that is on its chain of overflow pages."""
    max_local = pages.page_bytes - 35
    if payload_bytes <= max_local:
        return page[offset : offset + payload_bytes]
    min_local = (pages.page_bytes - 12) * 32 // 255 - 23
    local_bytes = min_local + (payload_bytes - min_local) % (pages.page_bytes - 4)
    end = offset + (local_bytes if local_bytes <= max_local else min_local)
    payload, next_page = page[offset:end], page[end : end + 4]
    while len(payload) < payload_bytes <= _MAX_PAYLOAD_BYTES:
        overflow = pages.read_page(int.from_bytes(next_page))
        if len(overflow) < pages.page_bytes:
            break
        payload, next_page = payload + overflow[4:], overflow[:4]
    return payload[:payload_bytes]


def _parse_record(payload: bytes) -> list[Any]:
    header_bytes, header_offset = _parse_varint(payload, 0)
    offset, columns = header_bytes, list[Any]()
    while header_offset < header_bytes:
        serial_type, header_offset = _parse_varint(payload, header_offset)
        if serial_type in _CONSTANTS:
            size = 0
            columns.append(_CONSTANTS[serial_type])
        elif serial_type == _FLOAT:
            size = 8
            columns.append(struct.unpack_from(">d", payload, offset)[0])
        elif serial_type in _INTEGER_BYTES:
            size = _INTEGER_BYTES[serial_type]
            columns.append(int.from_bytes(payload[offset : offset + size], signed=True))
        elif serial_type >= 13 and serial_type % 2:
            size = (serial_type - 13) // 2
            columns.append(payload[offset : offset + size].decode())
        else:
            raise ValueError(f"The log has no column of serial type {serial_type}.")
        offset += size
    if offset != len(payload):
        raise ValueError(f"The columns take {offset} bytes of a payload of {len(payload)}.")
    return columns


def _parse_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return a big-endian base-128 integer and the offset after it. The log has none of 9 bytes."""
    value = 0
    for index in range(offset, offset + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    raise ValueError(f"The varint at offset {offset} is longer than 8 bytes.")
