"""What outlives a server: published ops and kernels, stored arrays and tokens, in SQL."""
