"""Random tile programs, arguments and schedules, checked against `reference`. See docs/testing.md."""
