"""The Engine, and the state that it keeps between calls."""
