"""`edgeexit bench`: timing a model's modes against baselines, and describing the machine."""
