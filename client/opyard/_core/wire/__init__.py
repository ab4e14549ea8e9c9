"""How messages become bytes. Only `channel` does I/O."""
