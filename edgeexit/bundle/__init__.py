"""The `.edgeexit` file: a zip of a manifest, each segment's graphs and a trace."""
