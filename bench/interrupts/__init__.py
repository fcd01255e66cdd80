"""Checks that a signal at any time leaves the output of a command intact."""
