"""Checks that an input over each documented limit is rejected quickly, and in little memory."""
