"""Adding early exits to a trained classifier, without changing its weights."""

from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.export.adopt.pipeline import adopt

__all__ = ["Preprocessing", "adopt"]
