"""Reading JSON, and writing JSON and msgpack. The client speaks only frames, and needs neither."""
