"""The CPU's kernels: NumPy's, generated loops, and the tuned ones in C."""
