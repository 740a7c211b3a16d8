"""The trainer's side: the iterator, and the stages between the workers and `next()`.

Start at `iterator`. It makes a `plan`, from which `assembly` builds one of the `engines`.
"""
