"""The cascade pipeline that `train`, `export` and `analyze` share. Needs the `train` extra.

Candidates come from `training`, or from a frozen network: `networks` loads it, `stages` fixes its
input size, `branches` finds its branch points, and `candidates` fits exits to their `activations`.
`selection` keeps those that save time. `build` partitions, quantizes, lowers and calibrates them.
"""
