"""Fuzzing the five parsers: the bundle, the config, sensors, the camera's pipe and the API."""
