"""Run-time branches and loops: their blocks, what they carry, and what they may not change."""
