"""The passes that every program goes through, one a file."""
