"""The `opyard` command."""
