"""Lets pickles of earlier releases load. A pickle names the private module of each class in it."""

import sys
from importlib import import_module
from types import ModuleType

# For each module of 0.1.0 that is gone, the module that has its classes now.
_MOVED = {
    "collate._pad_fields": "collate._pad",
    "_messages": "_core.messages",
    "_options": "_core.options",
    "_resume.epochs": "_resume.legacy",
    "_resume.listening": "_resume.legacy",
    "_resume.position": "_resume.legacy",
    "_resume.loader": "_dataloader",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        home = _MOVED[self.__name__.removeprefix("headrace.")]
        return getattr(import_module(f"headrace.{home}"), name)


def register() -> None:
    for old in _MOVED:
        sys.modules[f"headrace.{old}"] = _Moved(f"headrace.{old}")
