"""Messages between a loader and its worker processes: a pickle, with its arrays beside it, in one write."""

from __future__ import annotations

import io
import pickle
import socket
import struct
import traceback
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from shardstream.errors import ShardstreamError, WorkerError
from shardstream.runtime.memory import from_heap

_PARTS_A_CALL = 512
_SMALL_BYTES = 2048  # an array below this is cheaper inside the pickle
_BUFFER_BYTES = 4 * 2**20


def reduce_tensor(obj: Any) -> Any:
    """A `reducer_override` that sends a tensor as an array, whose memory can travel beside the pickle."""
    if type(obj) is torch.Tensor:
        try:
            return torch.from_numpy, (obj.numpy(),)
        except (TypeError, RuntimeError):  # NumPy has no such type or layout
            pass
    return NotImplemented


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return reduce_tensor(obj)


def channel() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.settimeout(None)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return ends


def pack(message: Any) -> list[memoryview]:
    """Pickle first and send later, so that what cannot be pickled raises before a byte has gone."""
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _SMALL_BYTES:
            arrays.append(view)
        return view.nbytes < _SMALL_BYTES

    pickled = io.BytesIO()
    _Pickler(pickled, 5, buffer_callback=stays_inside).dump(message)
    parts = [*arrays, pickled.getbuffer()]
    return [memoryview(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))), *parts]


def send(end: socket.socket, packed: list[memoryview]) -> None:
    _transfer(end.sendmsg, packed)


def receive(end: socket.socket) -> Any:
    """Raises EOFError if the sender has gone. Keeping one of a message's arrays does not keep the others."""

    def exactly(*sizes: int) -> list[memoryview]:
        parts = [from_heap(size).data for size in sizes]
        _transfer(lambda views: end.recvmsg_into(views, 0, socket.MSG_WAITALL)[0], parts)
        return parts

    (count,) = struct.unpack("<Q", *exactly(8))
    *arrays, pickled = exactly(*struct.unpack(f"<{count}Q", *exactly(8 * count)))
    return pickle.loads(pickled, buffers=arrays)


def _transfer(move: Callable[[list[memoryview]], int], parts: list[memoryview]) -> None:
    """Move all of `parts`, none of which is empty, in as few system calls as will do."""
    rest = deque(parts)
    while rest:
        moved = move(list(islice(rest, _PARTS_A_CALL)))
        if not moved:
            raise EOFError
        while rest and moved >= len(rest[0]):
            moved -= len(rest.popleft())
        if moved:
            rest[0] = rest[0][moved:]


class RemoteTraceback(Exception):
    """The traceback of an error in another process, shown as that error's cause."""


def describe_error(error: BaseException) -> tuple[ShardstreamError, str]:
    """An error in a form that is sure to cross to another process."""
    own = type(error)(str(error)) if isinstance(error, ShardstreamError) else None
    portable = own or WorkerError(f"a worker raised {type(error).__name__}: {error}")
    return portable, "\n" + "".join(traceback.format_exception(error))
