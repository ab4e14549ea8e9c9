"""The CPU: NumPy's reference kernels, and generated C on one pool of threads."""
