"""Keeps the results of reading files on disk, so that a file is decoded once.

A `store` holds entries in a loader's `folder`. `memo` looks a call up there, by the `identity` of
its file and the fingerprint of its `code`. `readers` does the same for Pillow and OpenCV.
"""
