"""Battery sources, and the estimator that turns their readings into a reliable charge.

`reader` selects the driver of the configured source: `system`, `gauges`, `pisugar` or `file`.
`estimator` filters the readings of any source through `outliers` and `trend`.
"""
