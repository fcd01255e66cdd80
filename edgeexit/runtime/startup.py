"""Loading a model on every core, for commands whose run time is mostly start-up.

Checksums and engine initialisation release the GIL, so they run in parallel with the imports. That
uses about 25 MB more than `load`, which a long-running service would never get back.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from edgeexit.bundle.reader import group_graph_files, read_members
from edgeexit.embedded import locate_bundle
from edgeexit.engines.registry import load_segment

if TYPE_CHECKING:
    from edgeexit.runtime.model import Model


def load_in_parallel(model: str, threads: int, engine: str) -> Model:
    """Return the same model as `edgeexit.load`, sooner."""
    path = locate_bundle(model).absolute()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        members_future = pool.submit(read_members, path)
        import_module("numpy")  # Every engine needs it.
        members = members_future.result()
        files = group_graph_files(members.graphs, members.lowered_graphs)
        engines = pool.map(partial(load_segment, threads=threads, requested=engine), files)
        from edgeexit.bundle.archive import create_bundle
        from edgeexit.runtime.model import Model

        model_future = pool.submit(Model, create_bundle(members), threads, path, engine, engines)
        import_module("PIL.JpegImagePlugin")  # The first image will need it.
        return model_future.result()
