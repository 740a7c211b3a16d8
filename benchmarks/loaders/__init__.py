"""One module for each library, so that a trial imports no other.

A builder returns an iterable that makes one shuffled epoch each time it is iterated, and keeps its
workers in between. A module may also have a `prepare(job)`, which runs first and is not timed.
"""
