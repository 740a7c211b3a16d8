"""Carries batches from a worker process to the trainer, the process that iterates over the loader.

A message is one pickled object, such as a batch. `codec` takes its tensors out, and `layout` finds
their bytes. The worker's `arena` puts those bytes in a buffer of shared memory, and `channel` sends
the rest through a socket. The trainer makes tensors over the same buffer, and `leases` gives the
buffer back to the worker once they are gone.
"""
