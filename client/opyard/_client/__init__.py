"""The client: transports, the mirrored catalog, and resident arrays."""
