"""Runs PTX from any source on the CPU, and reports its races, deadlocks and faults (see docs/simulator.md)."""

from tmajit.backends.sim import Result, TensorMap, im2col_map, run_ptx, tiled_map

__all__ = ["Result", "TensorMap", "im2col_map", "run_ptx", "tiled_map"]
