"""`Array`, which turns NumPy code into calls of ops, in the client and in the server alike."""
