"""HTTP/1.1. The thread of each connection parses its requests, runs them, and replies."""
