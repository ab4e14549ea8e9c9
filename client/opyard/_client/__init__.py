"""The client: transports, the mirrored catalog, resident arrays and `jit`."""
