"""Benchmarks. Run each module or package here, except `support` and `pi`, with `python -m`."""
