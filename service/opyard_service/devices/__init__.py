"""Where plans run: memory, a queue, and the kernels of each kind of device."""
