"""Choosing constants and schedules by timing them."""
