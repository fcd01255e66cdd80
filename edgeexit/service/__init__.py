"""The camera service: a loop over a camera pipeline, a model manager and a power controller."""
