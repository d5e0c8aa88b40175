"""Kernels compiled ahead of time: a folder that Python and C can launch from, with no compiler."""
