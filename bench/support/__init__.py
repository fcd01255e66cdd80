"""Code that the benchmark commands share."""
