"""Runs workers, which turn tasks into batches, and keeps their results in order.

The trainer, the process that iterates over the loader, has a `Pool`. The pool sends each task to
the worker that a `Schedule` chooses, through a `WorkerGroup` of processes or of threads. Each of
those runs a `Worker`. A `Supervisor` deals with workers that die or stall.
"""
