"""The CPU: NumPy's reference kernels, and generated C under one OpenMP pool."""
