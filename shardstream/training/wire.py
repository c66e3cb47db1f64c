"""Messages between a loader and its worker processes: a pickle, with its arrays beside it in one buffer."""

from __future__ import annotations

import io
import pickle
import socket
import struct
import traceback
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from shardstream.errors import ShardstreamError, WorkerError

_ALIGNMENT = 64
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


def pack(message: Any) -> list[bytes | memoryview]:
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
    packed: list[bytes | memoryview] = [struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))]
    for part in parts:
        packed += [part, bytes(-len(part) % _ALIGNMENT)]
    return packed


def send(end: socket.socket, packed: list[bytes | memoryview]) -> None:
    for part in packed:
        if len(part):
            end.sendall(part)


def receive(end: socket.socket) -> Any:
    """Raises EOFError when the other end has gone."""
    (count,) = struct.unpack("<Q", _exactly(end, 8))
    sizes = struct.unpack(f"<{count}Q", _exactly(end, 8 * count))
    body = _exactly(end, sum(size + -size % _ALIGNMENT for size in sizes))
    parts, at = [], 0
    for size in sizes:
        parts.append(body[at : at + size])
        at += size + -size % _ALIGNMENT
    return pickle.loads(parts[-1], buffers=parts[:-1])


def _exactly(end: socket.socket, size: int) -> memoryview:
    # Arrow's pool hands back pages that are already mapped, where malloc would fault in new ones for each message.
    whole = memoryview(np.frombuffer(pa.allocate_buffer(size), np.uint8))
    rest = whole
    while len(rest):
        received = end.recv_into(rest, 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        rest = rest[received:]
    return whole


class RemoteTraceback(Exception):
    """The traceback of an error in another process, shown as that error's cause."""


def describe_error(error: BaseException) -> tuple[ShardstreamError, str]:
    """An error in a form that is sure to cross to another process."""
    own = type(error)(str(error)) if isinstance(error, ShardstreamError) else None
    portable = own or WorkerError(f"a worker raised {type(error).__name__}: {error}")
    return portable, "\n" + "".join(traceback.format_exception(error))
