"""The tile language: its tracer and its public functions."""

__all__: list[str] = []
