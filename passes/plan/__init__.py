"""The choices that hold for a whole kernel: roles, clusters, the order of tiles and the shapes of dots."""
