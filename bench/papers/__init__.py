"""Reproductions of the tables of the BoF paper and the thesis."""
