"""The CPU: NumPy's reference kernels, and generated C on one team of threads."""
