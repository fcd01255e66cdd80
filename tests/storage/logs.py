"""Writing logs quickly, and damaging them."""

import sqlite3
from contextlib import closing

from edgeexit.storage.schema import FILE_NAME, connect_writer, insert_record
from tests.service.samples import create_event, create_interval

PAGE_BYTES = 4096
START = 1.79e9
_TABLE_INTERIOR = 5


def write_log(state_dir, event_count, interval_count=0):
    state_dir.mkdir(exist_ok=True)
    with closing(connect_writer(state_dir / FILE_NAME)) as connection, connection:
        for index in range(event_count):
            insert_record(connection, create_event(START + index))
        for index in range(interval_count):
            insert_record(connection, create_interval(START + 10 * index))
    return state_dir / FILE_NAME


def find_root_page(path, name):
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        return connection.execute(query, [name]).fetchone()[0]


def find_leaf_pages(path, table):
    """Return (page number, row count) for each leaf of a two-level table, oldest first."""
    content = path.read_bytes()

    def read_integer(page, offset, size):
        return int.from_bytes(content[(page - 1) * PAGE_BYTES + offset :][:size])

    root = find_root_page(path, table)
    assert read_integer(root, 0, 1) == _TABLE_INTERIOR
    cells = [read_integer(root, 12 + 2 * index, 2) for index in range(read_integer(root, 3, 2))]
    pages = [read_integer(root, offset, 4) for offset in [*cells, 8]]
    return [(page, read_integer(page, 3, 2)) for page in pages]


def damage_page(path, page, content=b"\xff" * PAGE_BYTES, offset=0):
    with path.open("r+b") as file:
        file.seek((page - 1) * PAGE_BYTES + offset)
        file.write(content)
