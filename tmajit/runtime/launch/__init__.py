"""From a checked call and a program to a run, on a GPU or in the simulator."""
