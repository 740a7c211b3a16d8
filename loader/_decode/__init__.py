"""Puts off the work on each image, and then does it for the whole batch."""
