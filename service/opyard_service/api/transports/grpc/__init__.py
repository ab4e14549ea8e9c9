"""KServe v2 over gRPC. It needs the extra `grpc`, and is imported only for `--grpc-port`."""
