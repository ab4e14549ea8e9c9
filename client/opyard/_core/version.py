"""The version of the client and of the server."""

__version__ = "0.2.0"
