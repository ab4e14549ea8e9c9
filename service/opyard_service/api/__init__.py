"""The ways into the Engine: one table of routes, served over HTTP and over the stream."""
