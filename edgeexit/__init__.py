"""Early-exit image classification for the Raspberry Pi.

model = edgeexit.load("flowers.edgeexit")
print(model.predict("photo.jpg").label)
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from edgeexit.errors import EdgeExitError

if TYPE_CHECKING:
    from edgeexit.config.modes import Goal
    from edgeexit.runtime.inference import Answer
    from edgeexit.runtime.model import Model, load
    from edgeexit.runtime.planner import Plan

__all__ = ["Answer", "EdgeExitError", "Goal", "Model", "Plan", "load"]

# onnxruntime reads this at import, and otherwise sends telemetry for as long as it runs.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> object:
    # Importing onnxruntime and OpenCV takes longer than all of `edgeexit --help`.
    if name not in __all__:
        raise AttributeError(f"module 'edgeexit' has no attribute '{name}'")
    return getattr(import_module("edgeexit.runtime.model"), name)
