"""Objects on their way between the trainer and its workers: a cloudpickle, with large arrays beside it."""

from __future__ import annotations

import io
import pickle
import weakref
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from shardstream.workers import modules
from shardstream.workers.messages import reduce_tensor

_SMALL_BYTES = 2048  # an array below this is cheaper inside the pickle

_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Message(NamedTuple):
    pickled: bytes
    arrays: list[np.ndarray]

    def open(self) -> Any:
        # Ray's arrays are read-only views of its store, where tensors must be writable and may be kept for long.
        return pickle.loads(self.pickled, buffers=[array.copy() for array in self.arrays])


class Shipment(NamedTuple):
    """An object, and the code that another machine needs to open it."""

    sources: dict[str, modules.ModuleSource]
    parcel: Message

    def open(self) -> tuple[Any, dict[type, int]]:
        """The object, and the numbers by which `pack` can name the sender's classes to it."""
        modules.install(self.sources)
        content, classes = self.parcel.open()
        return content, {cls: number for number, cls in classes}


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, classes: Mapping[type, int]) -> None:
        self._classes = classes
        self._file = io.BytesIO()
        arrays: list[np.ndarray] = []
        self._arrays = arrays

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if view.nbytes >= _SMALL_BYTES:
                arrays.append(np.frombuffer(view, np.uint8))
            return view.nbytes < _SMALL_BYTES

        super().__init__(self._file, 5, buffer_callback=stays_inside)

    def reducer_override(self, obj: Any) -> Any:
        # Sent back whole, a class of `__main__` would have its methods replaced by copies with globals of their own.
        if isinstance(obj, type) and obj in self._classes:
            return _sent_class, (self._classes[obj],)
        reduced = reduce_tensor(obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced

    def pack(self, content: Any) -> Message:
        self.dump(content)
        return Message(self._file.getvalue(), self._arrays)


class _Surveyor(_Pickler):
    """Notes the modules that the pickle depends on, and the classes that no other process could import."""

    def __init__(self) -> None:
        super().__init__({})
        self.modules: set[str] = set()
        self.classes: list[tuple[int, type]] = []

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, (type, FunctionType)):
            self.modules.add(str(obj.__module__))
        elif type(obj).__module__ == "functools":  # such as a cached function, which is pickled by name
            self.modules.add(str(getattr(obj, "__module__", "")))
        if reduced is not NotImplemented and isinstance(obj, FunctionType):
            self.modules.update(modules.imported_by(obj.__code__, obj.__globals__.get("__package__")))
        if reduced is not NotImplemented and isinstance(obj, type):
            _sent_classes[id(obj)] = obj
            self.classes.append((id(obj), obj))
        return reduced


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def pack(content: Any, classes: Mapping[type, int] | None = None) -> Message:
    return _Pickler(classes or {}).pack(content)


def ship(content: Any) -> Shipment:
    surveyor = _Surveyor()
    parcel = surveyor.pack((content, surveyor.classes))  # the list is full by the time the pickler comes to it
    return Shipment(modules.gather(surveyor.modules), parcel)
