"""Recipes for the embedded models and those of the papers. Run each with `python -m`."""
