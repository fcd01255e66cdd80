"""Adding early exits to existing models. Needs the `train` extra."""
