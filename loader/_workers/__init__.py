"""The worker pool: processes or threads, and the CPU queue that they fill."""
