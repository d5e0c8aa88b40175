"""One model of the machine, which picks tiles, clusters and splits from a traced kernel and a call's sizes."""
