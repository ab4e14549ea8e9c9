"""HTTP and the stream: connections, bodies and the access log."""
