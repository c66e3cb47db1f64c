"""WebDataset tar files. Neighbouring members whose names agree up to the first dot make one record.

A record has `key`, and the bytes of each member under its suffix. Tar has no index, so a file that is to be cut is
walked once to find where its records start.
"""

from __future__ import annotations

import io
import re
import tarfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from shardstream.building.sources.base import BATCH_BYTES, MAX_RECORD_BYTES, OnError, SourceBatch
from shardstream.building.sources.pieces import TO_END, Cutter, Piece, Planning
from shardstream.building.sources.samples import Samples, grouping_notes
from shardstream.building.sources.streams import InputStream, StreamReader, cut_streams
from shardstream.errors import DamagedError, DataError
from shardstream.storage import Entry, is_junk

KEY = "key"

_MAX_HEADER_BYTES = 2**20  # long names and extended attributes
_CHANCE_CLASHES = 3  # of names, between files that may have nothing to do with each other
_MAX_REMEMBERED = 2**19  # samples, whose files must not come again
_EXAMINED_MEMBERS, _EXAMINED_BYTES = 50_000, 2**28  # of the first and the last file, for signs of a wrong grouping
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_BLOCK = tarfile.BLOCKSIZE
_EXTENSIONS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)


def _padded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _damage(stream: InputStream, offset: int, cause: object) -> DamagedError:
    return DamagedError(
        f"{stream.name}, byte {offset}: the tar file is damaged or cut short ({cause}). Copy or download it again."
    )


def _header(stream: InputStream) -> tarfile.TarInfo | None:
    """The next member's header, with the stream at its data. None for a block of zeros."""
    offset, blocks = stream.position, b""
    try:
        while True:
            blocks += (block := stream.read(_BLOCK))
            if len(block) == _BLOCK and not any(blocks):
                return None
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.type not in _EXTENSIONS:
                break
            if not 0 <= member.size <= _MAX_HEADER_BYTES - len(blocks):
                raise _damage(stream, offset, "a header is too long")
            blocks += stream.read(_padded(member.size))
        if len(blocks) > _BLOCK:
            with tarfile.TarFile(fileobj=io.BytesIO(blocks), encoding="utf-8") as archive:
                member = archive.next() or member
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise _damage(stream, offset, error) from error
    if member.size < 0:
        raise _damage(stream, offset, "a size is negative")
    return member


def _members(stream: InputStream, start: int, stop: int) -> Iterator[tuple[int, str, str, tarfile.TarInfo]]:
    """The offset, key, suffix and header of each file, with the stream at its data.

    tarfile's own loop is not used, because it takes a cut or damaged header for the end of the archive.
    """
    stream.seek(start)
    closed = False
    while stop == TO_END or stream.position < stop:
        offset = stream.position
        if closed:  # archives that were joined go on after their end marks
            stream.unread(more := stream.read(1))
            if not more:
                return
        member = _header(stream)
        closed = member is None
        if member is None:
            continue
        end = stream.position + (_padded(member.size) if member.isreg() else 0)
        name = member.name.removeprefix("./")
        if not member.isdir() and not is_junk(name) and not re.match(r"__[^/]*__(/|$)", name):
            found = _NAME.fullmatch(name)
            yield offset, found[1] if found else name, found[2].lower() if found else "", member
        stream.seek(end)


def _together(stream: InputStream, start: int, stop: int) -> Iterator[tuple[int, str, str, tarfile.TarInfo]]:
    """`_members`, but it raises if samples' files lie apart. A name that comes again whole is another sample."""
    seen: dict[str, frozenset[str]] = {}
    shared: dict[frozenset[str], frozenset[str]] = {}
    last, suffixes, apart = "", set[str](), list[str]()

    def close_sample() -> None:
        if (earlier := seen.get(last)) and earlier.isdisjoint(suffixes):
            apart.append(
                f"{stream.name}: {last}.{min(earlier)} and {last}.{min(suffixes)} are not neighbours, so they make "
                "separate records. Pack the files in the order of their names, with `tar --sort=name`."
            )
            if len(apart) > _CHANCE_CLASHES:
                raise DataError(apart[0])
        if suffixes and len(seen) < _MAX_REMEMBERED:
            seen[last] = shared.setdefault(own := frozenset(suffixes), own)

    for offset, key, suffix, member in _members(stream, start, stop):
        if suffix and key != last:
            close_sample()
            last, suffixes = key, set()
        suffixes |= {suffix} - {""}
        yield offset, key, suffix, member
    close_sample()
    if apart:
        warnings.warn(apart[0], stacklevel=2)


def _first_samples(planning: Planning, entry: Entry) -> Samples:
    samples: Samples = {}
    with suppress(DataError):  # reading reports it, where it can be skipped
        stream = InputStream(planning.store, entry)
        for offset, key, suffix, _ in islice(_members(stream, 0, TO_END), _EXAMINED_MEMBERS):
            if offset > _EXAMINED_BYTES:
                break
            if suffix:
                samples.setdefault(key, set()).add(suffix)
    return samples


def plan(planning: Planning) -> list[Piece]:
    ends = list(dict.fromkeys([planning.entries[0], planning.entries[-1]]))
    planning.notes += grouping_notes(planning.store.map(lambda entry: _first_samples(planning, entry), ends))

    def cut(stream: InputStream, cutter: Cutter) -> list[Piece]:
        last = None
        for offset, key, suffix, _ in _together(stream, 0, TO_END):
            if suffix and key != last:
                cutter.add(offset)
                last = key
        return cutter.finish(stream.position)

    return cut_streams(planning, cut, text=False)


class TarReader(StreamReader):
    """Reads the samples of WebDataset tar files."""

    def new_stream(self, entry: Entry) -> InputStream:
        return InputStream(self.store, entry)

    def read_stream(self, stream: InputStream, piece: Piece, on_error: OnError) -> Iterator[SourceBatch]:
        records: list[dict[str, Any]] = []
        start = piece.start

        def batch() -> SourceBatch:
            keys = [record[KEY] for record in records]
            return SourceBatch(records, lambda row: f"{stream.name}, sample {keys[row]!r}", stream.position - start)

        for record, fault in _samples(stream, piece):
            if fault:
                on_error(f"{stream.name}, sample {record[KEY]!r}", DataError(fault))
                continue
            records.append(record)
            if stream.position - start >= BATCH_BYTES:
                yield batch()
                records, start = [], stream.position
        if records:
            yield batch()


def _samples(stream: InputStream, piece: Piece) -> Iterator[tuple[dict[str, Any], str]]:
    """Each record of a piece, with what is wrong with it, or "" if nothing is."""
    record: dict[str, Any] = {}
    fault, size = "", 0
    for offset, key, suffix, member in _together(stream, piece.start, piece.stop):
        if not suffix:  # such as LICENSE, which WebDataset leaves out too
            continue
        if record and key != record[KEY]:
            yield record, fault
            record, fault, size = {}, "", 0
        record.setdefault(KEY, key)
        size += member.size
        if not member.isreg() or member.issparse():
            fault = f"{member.name!r} is a link or a special file. Pack with `tar --dereference --hard-dereference`."
        elif suffix in record:
            fault = f"the column {suffix!r} would come twice. Rename {member.name!r}."
        elif size > MAX_RECORD_BYTES:
            fault = f"it has more than {MAX_RECORD_BYTES} bytes, which is the limit. Split it."
        else:
            record[suffix] = stream.read(member.size)
            if len(record[suffix]) < member.size:
                raise _damage(stream, offset, f"{member.name!r} ends early")
    if record:
        yield record, fault
