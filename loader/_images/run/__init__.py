"""The two executors of a plan: the CPU, where samples are loaded, and the stage."""
