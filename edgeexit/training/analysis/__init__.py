"""HTML reports on exit placement and on each exit's errors. Needs the `train` extra."""

from edgeexit.training.analysis.pipeline import analyze

__all__ = ["analyze"]
