"""Compiling functions with numba, and the small pieces that several kernels are built from."""

# The numbers in a vector of `simd`. That module imports numba, which code that only lays out arrays does without.
LANES = 8
