"""NVIDIA's GPUs. `backend`, `kernels` and `matmul` plan with no CUDA; the rest need the extra."""
