"""Takes a batch from the sampler to `next()`.

Start at `iterator`, which runs one of the `engines`. Those send tasks to `workers`, which `fetch`
batches and `transport` them back.
"""
