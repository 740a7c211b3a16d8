"""Keeps decoded images on disk, so that a file is decoded once."""
