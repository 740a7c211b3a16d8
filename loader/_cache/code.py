"""A fingerprint of all that a function's result may depend on, apart from its arguments.

It follows the user's own code through its closures, its globals and their attributes. Installed
libraries are not followed: their versions stand for them.
"""

import dis
import functools
import os
import random
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128, xxh3_128_digest

# It is taken at every call, so it must stay cheap.
_MOST_OBJECTS, _MOST_BYTES = 20_000, 2**26
_ATOMS = {type(None), type(...), bool, int, float, complex, str, range, slice, torch.dtype}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
# The generators behind these modules' functions.
_BEHIND: dict[ModuleType, Any] = {
    random: random.random.__self__,  # type: ignore[attr-defined]
    np.random: np.random.rand.__self__,  # type: ignore[attr-defined]
}
GLOBAL_GENERATORS = [torch.default_generator, *_BEHIND.values()]
_NOT_CODE = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
_NOT_CODE |= {"__annotations__", "__orig_bases__", "__parameters__", "__dataclass_fields__"}


class Fingerprint:
    """Raises `TypeError` if the function depends on something that cannot be compared."""

    def __init__(self, function: object) -> None:
        # Their states are left out, since a function that draws from one is refused.
        self.generators: list[Any] = []
        self._hash = xxh3_128(f"{environment()} {torch.get_default_dtype()}".encode())
        # Each keeps its object alive, or another could get its id.
        self._seen: dict[object, tuple[int, object]] = {}
        self._waiting, self._steps, self._bytes = [function], 0, 0
        while self._waiting:
            self._add(self._waiting.pop())
        self.digest = self._hash.digest()

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self._note(repr(value))
        elif kind is tuple:  # Whether equal ones are one object is up to the compiler.
            self._follow("tuple", value)
        elif kind in (bytes, bytearray):
            self._note_bytes(value)
        elif id(value) in self._seen:
            self._note(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value, kind)

    def _add_object(self, value: Any, kind: type) -> None:
        if compiled := _compiled_digest(getattr(value, "__module__", None)):
            self._note(compiled)
        if kind is list:
            self._follow("list", value)
        elif kind is dict:
            self._follow("dict", [*value, *value.values()])
        elif kind in (set, frozenset):
            self._follow("set", sorted(value, key=repr))
        elif kind is FunctionType:
            self._add_function(value)
        elif kind is MethodType:
            self._follow("method", [value.__func__, value.__self__])
        elif isinstance(value, ModuleType):
            self._add_module(value, None)
        elif isinstance(value, type):
            self._note(f"{value.__module__}.{value.__qualname__}")
            if not _is_installed(value.__module__):
                members = {
                    name: each for name, each in vars(value).items() if name not in _NOT_CODE
                }
                self._follow("class", [value.__bases__, members])
        elif isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._note(f"{value.dtype} {value.shape}")
            self._note_bytes(value)
        elif isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().resolve_conj().reshape(-1).contiguous()
            self._note(f"{value.dtype} {value.shape}")
            self._note_bytes(flat.view(torch.uint8).numpy())
        elif isinstance(value, property):
            self._follow("property", [value.fget])
        elif isinstance(value, functools.cached_property):
            self._follow("property", [value.func])
        elif _is_librarys_wrapper(value, kind):  # What else it holds may be a cache or a lock.
            settings = [each for each in vars(value).values() if type(each) in _ATOMS]
            self._follow(kind.__name__, [value.__wrapped__, *settings])
        elif isinstance(value, staticmethod | classmethod):
            self._follow("wrapper", [value.__func__])
        elif kind is BuiltinFunctionType:
            owners = [] if value.__module__ else [value.__self__]  # Only a method has no module.
            self._follow(f"{value.__module__}.{value.__qualname__}", owners)
        elif not isinstance(value, _LOCKS):
            self._add_by_reduction(value, kind)

    def _add_by_reduction(self, value: Any, kind: type) -> None:
        """Pickling's own description of an object. Nothing is pickled."""
        try:
            parts = value.__reduce_ex__(4)
            parts = (parts,) if isinstance(parts, str) else parts
            rest = [list(items or ()) for items in parts[3:5]]
        except Exception:
            if not isinstance(value, re.Pattern | np.ufunc):
                raise TypeError(
                    f"it uses a {kind.__name__}, and there is no telling when that changes: make "
                    "that inside the function"
                ) from None
            parts, rest = (getattr(value, "pattern", None), repr(value)), []
        self._follow("object", [kind, *parts[:3], *rest])

    def _add_function(self, function: FunctionType) -> None:
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                cells.append(cell.cell_contents)
        if _is_installed(function.__globals__.get("__name__", "")):
            # A library's decorator, or its factory of functions, holds the user's part in a cell.
            self._follow(f"{function.__module__}.{function.__qualname__}", cells)
            return
        digest, names, imports = _outline(code := function.__code__)
        if computed := {"import_module", "__import__", "exec", "globals"}.intersection(names):
            raise TypeError(f"it calls {min(computed)}, which may lead to any code")
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        for name, taken, level in imports:
            with suppress(ImportError, TypeError):
                used.append(__import__(name, function.__globals__, None, taken, level))
        used += [*cells, *(function.__defaults__ or ())]
        for value in used:
            if isinstance(value, ModuleType):
                self._add_module(value, None if "getattr" in names else names)
        used = [each for each in used if not isinstance(each, ModuleType)]
        self._follow(digest, [function.__kwdefaults__, vars(function), *used])
        if {"environ", "getenv"} & {*names}:
            texts = [*_texts(code), *(each for each in used if type(each) is str)]
            self._note(repr([os.environ.get(text) for text in texts if text.isidentifier()]))

    def _add_module(self, module: ModuleType, names: tuple[str, ...] | None) -> None:
        """Its attributes that the calling code names. With None, those may be any of the user's."""
        if (id(module), names) in self._seen:
            return
        self._seen[id(module), names] = 0, module
        self._note(module.__name__)
        self.generators += [_BEHIND[module]] if module in _BEHIND else []
        if not (is_installed := _is_installed(module.__name__)):
            self._note(_file_digest(vars(module).get("__file__")))
        public = (name for name in vars(module) if not (is_installed or name.startswith("__")))
        for name in list(public) if names is None else names:
            if isinstance(value := vars(module).get(name), ModuleType):
                self._add_module(value, names)
            elif value is not None and (not is_installed or _is_own_function(value)):
                self._follow(name, [value])

    def _follow(self, label: str, values: Sequence[object]) -> None:
        if {*map(type, values)} <= _ATOMS:  # This is many times as fast for a table of labels.
            self._steps += len(values)
            self._note(f"{label} {values!r}")
        else:
            self._waiting += values
            self._note(f"{label} {len(values)}")

    def _note(self, text: str) -> None:
        self._steps += 1
        if self._steps + len(self._waiting) > _MOST_OBJECTS or self._bytes > _MOST_BYTES:
            raise TypeError(
                "it can reach too many values to compare at each call, as a method of a whole "
                "dataset does: make it a function, and pass what it needs as arguments"
            )
        self._hash.update(f"{len(text)} {text}".encode(errors="surrogatepass"))

    def _note_bytes(self, data: Any) -> None:
        self._bytes += data.nbytes if isinstance(data, np.ndarray) else len(data)
        self._note(str(self._bytes))
        self._hash.update(data.tobytes() if isinstance(data, np.ndarray) else data)


def state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        return state["has_gauss"], [np.asarray(each).tolist() for each in state["state"].values()]
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


@functools.cache
def environment() -> str:
    """Python, the kind of CPU, and the version of each installed package."""
    found = (path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    text = f"{sys.version} {torch.backends.cpu.get_cpu_capability()} {sorted(set(found))}"
    return xxh3_128_digest(text.encode()).hex()


@functools.lru_cache(maxsize=4096)
def _outline(code: CodeType) -> tuple[str, tuple[str, ...], tuple[Any, ...]]:
    """A digest without line numbers, the names that it uses, and the arguments of its imports."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    imports = [
        (step.argval, steps[number - 1].argval, steps[number - 2].argval)
        for number, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    names, constants = [*code.co_names], []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constant, more_names, more_imports = _outline(constant)
            names, imports = [*names, *more_names], [*imports, *more_imports]
        constants.append(sorted(map(repr, constant)) if type(constant) is frozenset else constant)
    shape = code.co_argcount, code.co_varnames, code.co_flags, getattr(code, "co_exceptiontable", 0)
    digest = xxh3_128_digest(repr((code.co_code, constants, names, shape)).encode()).hex()
    return digest, tuple(dict.fromkeys(names)), tuple(imports)


def _texts(code: CodeType) -> list[str]:
    inner = [text for each in code.co_consts if isinstance(each, CodeType) for text in _texts(each)]
    return [each for each in code.co_consts if isinstance(each, str)] + inner


def _is_librarys_wrapper(value: object, kind: type) -> bool:
    is_wrapper = "__wrapped__" in getattr(value, "__dict__", ())
    return is_wrapper and kind is not functools.partial and _is_installed(kind.__module__)


def _is_own_function(value: object) -> bool:
    """Whether it is the user's, as one is that has been patched into a library."""
    return type(value) is FunctionType and not _is_installed(value.__globals__.get("__name__", ""))


@functools.cache
def _is_installed(module: str) -> bool:
    top = module.partition(".")[0]
    if top == "headrace":
        return True
    path = getattr(sys.modules.get(module), "__file__", None) or getattr(
        sys.modules.get(top), "__file__", None
    )
    if path is None:
        return top in sys.stdlib_module_names
    return is_in_library(path)


def is_in_library(path: str) -> bool:
    return path.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    return tuple(os.path.join(folder, "") for folder in folders)


def _compiled_digest(module: Any) -> str:
    """That of an extension module of the user's own, which has no code to follow."""
    if type(module) is not str or _is_installed(module):
        return ""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return _file_digest(path) if path.endswith(tuple(EXTENSION_SUFFIXES)) else ""


@functools.cache
def _file_digest(path: str | None) -> str:
    """This covers what is reached by a computed name, and compiled code."""
    with suppress(OSError, TypeError):
        return xxh3_128_digest(Path(path).read_bytes()).hex()  # type: ignore[arg-type]
    return ""
