"""Columnar data structures and the JIT compilation of the kernels that process them."""
