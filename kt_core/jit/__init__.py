"""Compiling functions with numba, and the small pieces that several kernels are built from."""
