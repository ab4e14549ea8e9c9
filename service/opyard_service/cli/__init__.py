"""The server's commands, which wire its parts together."""
