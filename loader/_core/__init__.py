"""What every other part shares: messages, errors, seeds, sources and shutdown.

Throughout the source, the trainer is the process that iterates over the loader, and a stream is an
iterable dataset.
"""
