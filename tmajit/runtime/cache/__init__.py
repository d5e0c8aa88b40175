"""Compiled programs and tuning results on disk."""
