"""The trainer's side: the iterator, and the stages between the workers and `next()`."""
