"""The explicit level. `tmajit.hw` is its public face."""
