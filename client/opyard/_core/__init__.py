"""What the client and the server share: specs, dtypes, graphs, schemas, errors and the wire."""
