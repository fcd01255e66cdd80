"""The exit policy in pure NumPy: the exit rule, its replay over a trace, and the solver.

It takes labels and arrays, and knows nothing of the bundle file, the engines or torch.
"""
