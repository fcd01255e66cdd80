"""Frame sources (cameras, streams and files) and motion detection.

    with open_source(settings) as source:
        gate = MotionGate(motion)
        while source.state != "ended":
            frame = source.read(timeout=0.5)
            if frame and gate.check(frame.image, frame.time):
                prediction = model.predict(frame.image)

`FrameSource` states the contract. Sources, gates and finders are not thread-safe.
"""

from edgeexit.camera.factory import open_source
from edgeexit.camera.geometry import Box
from edgeexit.camera.motion import MotionGate
from edgeexit.camera.source import Clock, Frame, FrameSource, SourceState
from edgeexit.camera.subjects import SubjectFinder

__all__ = [
    "Box",
    "Clock",
    "Frame",
    "FrameSource",
    "MotionGate",
    "SourceState",
    "SubjectFinder",
    "open_source",
]
