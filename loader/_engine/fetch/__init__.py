"""Turns a list of indices into a batch, in a worker or in the trainer."""
