"""Kernels that clients wrote in C or CUDA: their ABI, and running them where a fault is contained.

That contains mistakes, not malice. Such a kernel runs with the server's own rights.
"""
