"""A stream resumes exactly, soon, and from the states of every release."""

import json
import pickle
import zlib
from itertools import islice
from pathlib import Path

import pytest
from document_streams import (
    OwnIterator,
    Stateful,
    StatefulIterator,
    Stateless,
    documents,
    plain,
    through_json,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from headrace.streams import mix, pack, shuffle
from headrace.streams._state import start_of

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")

# A strategy draws a function that builds the stream, since a resumed run needs a new one.
sources = st.builds(
    lambda kind, first, count: lambda: kind(documents(first, count)),
    st.sampled_from([list, Stateless, Stateful, OwnIterator, StatefulIterator]),
    st.integers(0, 99),
    st.integers(1, 12),
)


def wrapped(inner):
    on_end = st.sampled_from(["drop", "stop", "restart", "cycle"])
    return st.one_of(
        st.builds(lambda make, size: lambda: shuffle(make(), size), inner, st.integers(1, 6)),
        st.builds(
            lambda make, length, eos, drop: lambda: pack(make(), length, eos=eos, drop_last=drop),
            inner,
            st.integers(3, 20),
            st.just(0),  # or a cycle of empty documents would never fill a sequence
            st.booleans(),
        ),
        st.builds(
            lambda makes, end: lambda: mix([m() for m in makes], [1, 3][: len(makes)], on_end=end),
            st.lists(inner, min_size=1, max_size=2),
            on_end,
        ),
    )


def head(stream, count=30):
    return [plain(sample) for sample in islice(stream, count)]


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(wrapped(st.recursive(sources, wrapped, max_leaves=3)))
def test_any_nesting_resumes_after_every_sample(make):
    try:
        list(islice(make(), 60))
    except RuntimeError as error:  # `pack` has dropped all that a source holds.
        assume("yields nothing" not in str(error))
    stream = make()
    head(stream, 3)  # an abandoned pass leaves no trace
    stream.set_epoch(1)
    whole, states = [], [stream.state_dict()]
    for sample in islice(stream, 30):
        whole.append(plain(sample))
        states.append(stream.state_dict())
    for cut, state in enumerate(states):
        resumed = make() if cut % 2 else stream
        resumed.load_state_dict(through_json(state))
        assert head(resumed, 30 - cut) == whole[cut:]
    # A run may be cut again before it has gone anywhere, or after one sample.
    state = states[0]
    for expected in whole:
        first, second = make(), make()
        first.load_state_dict(state)
        second.load_state_dict(first.state_dict())
        assert head(second, 1) == [expected]
        state = second.state_dict()


def test_a_loaded_place_serves_one_pass_of_its_own_epoch():
    stream = shuffle(Stateful(range(10)), 4)
    whole = list(stream)
    at_the_end = stream.state_dict()
    head(stream, 5)
    stream.load_state_dict(midway := stream.state_dict())
    stream.set_epoch(0)
    iter(stream)
    assert list(pickle.loads(pickle.dumps(stream))) == list(stream) == whole[5:]
    assert list(stream) == whole
    stream.load_state_dict(at_the_end)
    assert list(stream) == []
    stream.load_state_dict(midway)
    stream.set_epoch(1)
    assert len(list(stream)) == 10


class Endless(Stateful):
    def __iter__(self):
        while True:
            self.position += 1
            self.reads += 1
            yield self.samples


def test_a_resume_after_a_million_samples_reads_one_window_again():
    stream = shuffle(first := Endless("a sample"), 10_000)
    assert sum(1 for _ in islice(stream, 1_000_001)) == 1_000_001
    state = stream.state_dict()
    assert len(pickle.dumps(state)) < 300
    resumed = shuffle(second := Endless("a sample"), 10_000)
    resumed.load_state_dict(state)
    next(iter(resumed))
    assert (second.reads, second.position) == (10_000, first.position)


@pytest.mark.parametrize("steps", [1, 37, 500])
def test_a_packed_mix_reads_a_window_of_each_source_again_at_most(steps):
    def make():
        sources = [Endless([1, 2, 3]), Endless([4, 5])]
        return pack(mix([shuffle(sources[0], 100), sources[1]], [1, 1]), 16), sources

    (stream, before), (resumed, after) = make(), make()
    head(stream, steps)
    resumed.load_state_dict(stream.state_dict())
    head(resumed, 1)
    for old, new, window in zip(before, after, [100, 16], strict=True):
        assert old.position - (new.position - new.reads) <= window


@pytest.mark.filterwarnings("default")
def test_a_source_without_a_state_is_read_again_with_a_warning():
    stream = shuffle(Stateless(range(50)), 10)
    head(stream, 25)
    stream.load_state_dict(stream.state_dict())
    with pytest.warns(RuntimeWarning, match="reads 20 samples of Stateless again"):
        assert len(list(stream)) == 25


@pytest.mark.parametrize(
    ("wrap", "left"),
    [(lambda s: shuffle(s, 10), 15), (lambda s: shuffle(s, 10), 22), (lambda s: pack(s, 3), 18)],
)
def test_a_source_that_has_shrunk_is_refused(wrap, left):
    stream, shrunk = wrap(Stateless([[1] * 4] * 50)), wrap(Stateless([[1] * 4] * left))
    head(stream, 25)
    shrunk.load_state_dict(stream.state_dict())
    with pytest.raises(RuntimeError, match="holds less than when the state was saved"):
        list(shrunk)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version is 3, but this stream's is 2"),
        ({"stream": "shuffle(<iterable>, 5, seed=0)"}, r"5, seed=0\)', but .* 4, seed=0"),
        ({"epoch": -1}, "epoch must be .* not -1"),
        ({"place": None}, "place is damaged: None"),
        (
            {"place": ([[None, 0, 0], 0, 4], 1, 0, ())},
            r"place\[2\] must be an integer from 0 to 3, not 4",
        ),
        (
            {"place": ([["x", 0, 0], 0, 0], 1, 0, ())},
            r"place\[0\]\[0\] must be a pair, a number or None, not 'x'",
        ),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    stream = shuffle(Stateful(range(10)), 4)
    head(stream, 5)
    state = stream.state_dict()
    with pytest.raises(ValueError, match=message):
        stream.load_state_dict({**state, **change})
    assert stream.state_dict() == state


def released(on_end):
    parts = [
        shuffle(Stateful(documents(0, 5000)), 4500, seed=7),
        shuffle(documents(5000, 5000), 4500, seed=7),
        shuffle(StatefulIterator(documents(10_000, 40)), 16),
        Stateless(documents(11_000, 300)),
    ]
    return pack(mix(parts, [0.4, 0.3, 0.2, 0.1], seed=7, on_end=on_end), 256, eos=1)


def checksum(stream):
    return zlib.crc32(str(head(stream, 300)).encode())


@pytest.mark.parametrize("on_end", ["drop", "stop", "restart", "cycle"])
def test_states_of_release_0_2_0_resume_to_the_same_order(on_end):
    # Users' checkpoints rely on these. If this fails, mend the code and not the stored values.
    stored = json.loads((Path(__file__).parent / "states/states-0.2.0.json").read_text())[on_end]
    stream = released(on_end)
    stream.load_state_dict(stored["state"])
    assert through_json(stream.state_dict()) == stored["state"]
    assert checksum(stream) == stored["rest"]
    start = {**stored["state"], "epoch": 4, "place": start_of(stream._form(is_old=True))}
    stream.load_state_dict(start)
    assert checksum(stream) == stored["next epoch"]
    stream.set_epoch(5)
    assert stream.state_dict()["version"] == 2


@pytest.mark.parametrize("on_end", ["drop", "stop", "restart", "cycle"])
def test_states_of_format_2_resume_to_the_same_order(on_end):
    stored = json.loads((Path(__file__).parent / "states/version-2.json").read_text())[on_end]
    (stream := released(on_end)).load_state_dict(stored["state"])
    assert through_json(stream.state_dict()) == stored["state"]
    assert checksum(stream) == stored["rest"]
    stream.set_epoch(4)
    assert checksum(stream) == stored["next epoch"]
