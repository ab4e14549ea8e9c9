"""The routes under /v1, which both transports serve."""
