"""Carries batches from a worker process to the trainer."""
