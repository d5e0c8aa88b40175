"""Rewrites that keep a program's meaning and know no hardware."""
