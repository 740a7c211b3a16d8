"""Raises `KeyboardInterrupt` at a chosen line of headrace, as a signal's handler could."""

import functools
import itertools
import linecache
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import headrace

SOURCE = str(Path(headrace.__file__).parent)


@contextmanager
def interrupted(is_chosen):
    """Interrupt this thread at the first line for which `is_chosen((file, number))` is true.

    Yields a list, which holds the line once it has been interrupted. The interrupt must come out
    of the block, and ends there.
    """
    hit, pid = [], os.getpid()

    def on_call(frame, event, argument):
        if os.getpid() != pid:  # a forked worker
            sys.settrace(None)
            return None
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        entered = set()

        def on_line(frame, event, argument):
            if event != "line" or os.getpid() != pid:
                return on_line
            line = frame.f_code.co_filename, frame.f_lineno
            if _starts_a_with_block(line):
                # Python returns to this line to leave the block, and handles no signal there.
                entered.symmetric_difference_update({line})
                if line not in entered:
                    return on_line
            if is_chosen(line):
                hit.append(line)
                raise KeyboardInterrupt  # which also ends the tracing
            return on_line

        return on_line

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield hit
    except KeyboardInterrupt:
        if not hit:
            raise
    else:
        assert not hit, f"the interrupt at {hit} was swallowed"
    finally:
        sys.settrace(before)


def at_each_line():
    """Yields one `interrupted` for each line that a block runs, and a last one that lets it end."""
    lines = []
    for chosen in itertools.count(1):
        lines.clear()
        yield interrupted(lambda line, chosen=chosen: lines.append(line) or len(lines) == chosen)
        if len(lines) < chosen:
            break
    assert lines


@functools.cache
def _starts_a_with_block(line):
    return linecache.getline(*line).lstrip().startswith("with ")
