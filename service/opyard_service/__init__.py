"""The opyard server. Nothing in this package is public."""
