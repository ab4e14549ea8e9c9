"""Who runs on a device next, and who may wait."""
