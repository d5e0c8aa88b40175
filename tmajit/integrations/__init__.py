"""Kernels inside other frameworks. Each is imported only when it is used."""
