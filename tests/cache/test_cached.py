"""`headrace.cached` gives a function's own results, and never those of other code or files."""

import functools
import importlib
import os
import pickle
import random
import sys
import zlib
from collections import namedtuple
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from headrace import DataLoader, cached, sample_rng
from headrace._cache import readers
from headrace._cache.code import Fingerprint
from support import assert_same


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(range(12)))
    return path


@pytest.fixture
def load(tmp_path):
    """Calls a function as a new loader's sample. Returns the result, and whether it was a hit."""

    def load(function, *arguments, **options):
        def call(index, sample):
            return function(*arguments)

        options |= {"collate_fn": lambda sample: sample, "cache": tmp_path / "cache"}
        (result,) = loader = DataLoader([0], None, transform=call, **options)
        return result, loader.stats().cache_hit_rate == 1

    return load


def everything(path):
    array = np.fromfile(path, np.uint8).reshape(3, 4)
    tensor = torch.from_numpy(array.copy())
    return {
        "arrays": (array, array.T.astype(">f4"), array[:0], array[0, 0], np.array(["é", "no"])),
        "tensors": [tensor.T.bfloat16(), tensor[::2] > 3, tensor[0, 0], tensor[:0], tensor * 1j],
        7: (None, True, 2**70, -0.0, 1 / 3, 2j, "text\ud800", b"bytes", (), {}),
    }


@cached
def decorated(path):
    return np.fromfile(path, np.uint8)


def test_a_miss_and_a_hit_are_the_functions_own_result(load, path):
    expected = everything(path)
    for is_hit in False, True, True:
        result, was_hit = load(cached(everything), path)
        assert was_hit == is_hit
        assert_same(result, expected)
        assert result["arrays"][1].strides == expected["arrays"][1].strides
        assert result["tensors"][0].stride() == expected["tensors"][0].stride()
        result["arrays"][0][:] = 0
        result["tensors"][0].zero_()


def test_outside_a_loader_with_a_cache_it_is_the_plain_function():
    token = object()
    function = cached(lambda anything: token)
    assert function(1) is token
    assert list(DataLoader([0], None, transform=lambda *_: function(1))) == [token]


def test_it_pickles_as_a_decorator_and_as_a_call(path):
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_same(pickle.loads(pickle.dumps(cached(np.fromfile)))(path, np.uint8), decorated(path))


def test_workers_share_entries(load, path):
    assert [load(decorated, path, num_workers=1)[1] for _ in range(2)] == [False, True]


def test_every_argument_and_every_file_counts(load, path, tmp_path):
    def read(source, *others):
        return repr([Path(o).read_bytes() if os.path.isfile(str(o)) else o for o in others])

    (mask := tmp_path / "mask").write_bytes(b"1")
    cases = [(), (1,), (1.0,), (True,), ("1",), ([1],), ((1,),), (np.float32,), (str(mask),)]
    for is_hit in False, True:
        for others in cases:
            assert load(cached(read), path, *others) == (read(path, *others), is_hit)
    mask.write_bytes(b"2")
    assert load(cached(read), path, str(mask)) == ("[b'2']", False)
    assert [load(cached(len), data) for data in (b"a", b"ab", b"a")] == [
        (1, False),
        (2, False),
        (1, True),
    ]


def test_a_file_that_changes_while_it_is_read_is_not_stored(load, path):
    def read(path):
        content = path.read_bytes()
        path.write_bytes(b"another")
        later = path.read_bytes()
        path.write_bytes(content)
        os.utime(path, (random.SystemRandom().random(),) * 2)
        return later

    assert [load(cached(read), path)[1] for _ in range(2)] == [False, False]


MODULE = """
import os
import helper
SCALE, VARIABLE = {scale}, "RATE"

class Shift:
    def __init__(self):
        self.by = {attribute}
    def __call__(self, value):
        return value + self.by + {method}

shift = Shift()

def inner(value):
    return [each * {inner} for each in [value]][0]

def read(path, default={default}):
    import late
    from package import part
    rate = os.getenv(VARIABLE)
    return shift(inner(SCALE)), default, helper.give(), late.VALUE, part.VALUE, rate, {body}
"""


def test_an_edit_of_any_code_that_it_reaches_is_a_miss(load, path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    numbers = dict.fromkeys(["scale", "attribute", "method", "inner", "default", "body"], 1)
    numbers |= {"helper": 1, "late": 1, "part": 1, "rate": 1}
    (tmp_path / "package").mkdir()

    def run(blank_lines=0):
        (tmp_path / "reader.py").write_text("\n" * blank_lines + MODULE.format(**numbers))
        (tmp_path / "helper.py").write_text(f"def give(): return {numbers['helper']}")
        (tmp_path / "late.py").write_text(f"VALUE = {numbers['late']}")
        (tmp_path / "package/part.py").write_text(f"VALUE = {numbers['part']}")
        monkeypatch.setenv("RATE", str(numbers["rate"]))
        for name in "reader", "helper", "late", "package", "package.part":
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        read = importlib.import_module("reader").read
        result, is_hit = load(cached(read), path)
        assert result == read(path)
        return is_hit

    assert [run(), run(blank_lines=3)] == [False, True]
    for name in numbers:
        numbers[name] = 2
        assert [run(), run()] == [False, True], name


def test_closures_partials_and_objects_count_whenever_they_change(load, path):
    settings = {"scale": 2}
    layer = torch.nn.Linear(1, 1).requires_grad_(False)
    function = cached(lambda path: layer(torch.ones(1)).item() * settings["scale"])
    for change in dict, lambda: settings.update(scale=3), layer.bias.zero_:
        change()
        assert [load(function, path) for _ in range(2)] == [(function(path), hit) for hit in (0, 1)]
    for count in 2, 3:
        partial = cached(functools.partial(np.fromfile, dtype=np.uint8, count=count))
        assert len(load(partial, path)[0]) == count


def test_a_function_that_fills_a_table_is_stored_once_that_is_full(load, path):
    table = {}
    function = cached(lambda source: len(source) * table.setdefault("scale", 2))
    assert [load(function, b"abc") for _ in range(3)] == [(6, False), (6, False), (6, True)]


def test_a_function_that_changes_itself_at_every_call_is_never_stored(load):
    calls = []

    @cached
    def counting(source):
        calls.append(source)
        return len(calls)

    with pytest.warns(UserWarning, match="counting changes something that it uses at every call"):
        assert [load(counting, b"a") for _ in range(20)] == [(n + 1, False) for n in range(20)]


class Times:
    def __init__(self, function, factor):
        functools.update_wrapper(self, function)
        self.factor = factor

    def __call__(self, source):
        return self.__wrapped__(source) * self.factor


def test_the_settings_of_wrappers_and_of_modules_count(load):
    def scaled(source, factor=1):
        return len(source) * factor

    config = ModuleType("config")
    holder = SimpleNamespace(config=config)
    for factor in 1, 2, 3:
        config.FACTOR, name = factor, "FACTOR"
        for function in [
            functools.update_wrapper(functools.partial(scaled, factor=factor), scaled),
            Times(scaled, factor),
            lambda source: holder.config.FACTOR,
            lambda source, name=name: getattr(config, name),
        ]:
            assert [load(cached(function), b"a") for _ in "ab"] == [(factor, 0), (factor, 1)]


def test_a_rebuilt_extension_is_a_miss(load, tmp_path, monkeypatch):
    def digest(content):
        # A built-in function names its module, and that names its file.
        (file := tmp_path / f"{content}.so").write_text(content)
        monkeypatch.setitem(sys.modules, "own_extension", SimpleNamespace(__file__=str(file)))
        return Fingerprint(zlib.crc32).digest

    monkeypatch.setattr(zlib.crc32, "__module__", "own_extension")
    assert digest("one") == digest("one") != digest("two")


@pytest.mark.parametrize("reader", ["Python", "OpenCV"])
def test_a_file_that_the_function_finds_by_itself_counts(load, path, reader):
    import cv2

    readers.install()

    def read(path):
        try:
            if reader == "OpenCV":
                return int(cv2.imread(f"{path}.png")[0, 0, 0])
            return Image.open(f"{path}.png").getpixel((0, 0))
        except (FileNotFoundError, TypeError):
            return None

    assert [load(cached(read), path) for _ in range(2)] == [(None, False), (None, True)]
    for level in 1, 2:
        Image.new("L", (1, 1), level).save(f"{path}.png")
        assert [load(cached(read), path) for _ in range(2)] == [(level, False), (level, True)]


def test_a_path_may_be_bytes_or_a_later_keyword(load, path):
    size = cached(lambda path, scale=1: os.stat(path).st_size * scale)
    for content in b"a", b"ab":
        path.write_bytes(content)
        assert load(size, np.array([os.fsencode(path)])[0]) == (len(content), False)
        assert load(lambda: size(scale=1, path=path)) == (len(content), False)


def test_a_method_goes_by_its_object(load, path):
    class Reader:
        def __init__(self, count):
            self.count = count

        @cached
        def read(self, path):
            return path.read_bytes()[: self.count]

    assert [load(Reader(count).read, path) for count in (1, 2, 1)] == [
        (b"\0", False),
        (b"\0\1", False),
        (b"\0", True),
    ]


OWN = np.random.default_rng(0)


@pytest.mark.parametrize("options", [{}, {"item_concurrency": 2}], ids=["alone", "on threads"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda path: random.random(),
        lambda path: np.random.normal(),
        lambda path: torch.rand(1),
        lambda path: OWN.random(),
        lambda path: np.random.default_rng().random(),
        lambda path: sample_rng().random(),
    ],
)
def test_a_function_that_draws_is_refused(load, path, draw, options):
    with pytest.raises(RuntimeError, match=r"draws random numbers|sample_rng"):
        load(cached(draw), path, **options)


def test_what_cannot_be_stored_or_compared_is_refused(load, path, tmp_path):
    paths = [str(number) for number in range(50_000)]
    with open(path, "rb") as handle:
        for function, arguments, text in [
            (
                lambda path: object(),
                [path],
                "result of <lambda> .* builtins.object cannot be",
            ),
            (lambda path: namedtuple("Pair", "a b")(1, 2), [path], "Pair cannot be stored"),
            (lambda path: np.array([None]), [path], "numpy.ndarray cannot be stored"),
            (
                lambda path: torch.ones(1, requires_grad=True),
                [path],
                "torch.Tensor cannot be",
            ),
            (lambda path, how: 1, [path, print], "cannot be cached: builtins.builtin"),
            (lambda index: 1, [3], "must take a path or bytes first"),
            (lambda path: 1, [tmp_path], "is a folder"),
            (lambda path: handle.read(), [path], "uses a BufferedReader"),
            (lambda path: paths[0], [path], "too many values"),
            (lambda path: importlib.import_module("math").pi, [path], "calls import_module"),
        ]:
            with pytest.raises(TypeError, match=text):
                load(cached(function), *arguments)
    with pytest.raises(FileNotFoundError):
        load(decorated, tmp_path / "missing")
