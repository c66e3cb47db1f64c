"""Stand-ins for the `tfrecord` package's torch datasets, which take its arguments and give its dtypes and shapes.

Both are ShardedIterableDatasets that read whole records, with a transform that parses each. That package types a value
by its own record and not by a schema, so records that disagree with each other must work here too.
docs/from-tfrecord.md lists the differences.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from shardstream.datasets.mix import Mix
from shardstream.datasets.opening import open_catalog
from shardstream.errors import DataError, UsageError
from shardstream.formats.catalog import Catalog
from shardstream.formats.tfrecord.describing import describe
from shardstream.formats.tfrecord.layout import RECORD_COLUMN
from shardstream.formats.traits import FORMATS, TFRECORD
from shardstream.native.portable import parse_record
from shardstream.storage import Entry, Store, expand
from shardstream.training.dataset import ShardedIterableDataset
from shardstream.training.position import PositionTracker
from shardstream.training.rank import RankFinder

__all__ = ["MultiTFRecordDataset", "TFRecordDataset"]

_Path = str | os.PathLike[str]
_Description = Sequence[str] | Mapping[str, str | None] | None
_KINDS = {"bytes_list": "byte", "float_list": "float", "int64_list": "int"}
_LAP = 2**32  # between the epochs that one endless pass goes through, so that no later pass repeats their orders


class _PackageDataset(ShardedIterableDataset):
    def __init__(self, source: Catalog | Mix, parse: _Parser, shuffle: bool, options: Mapping[str, Any]) -> None:
        known = ("batch_size", "drop_last", "even", "seed", "rank", "world_size", "storage_options")
        if unknown := [name for name in options if name not in known]:
            raise UsageError(
                f"there is no argument {unknown[0]!r}. Beyond tfrecord's own, there are: {', '.join(known)}."
            )
        super().__init__(source, shuffle=shuffle, columns=[RECORD_COLUMN.name], transform=parse, **options)
        # Loops written for that package never call set_epoch.
        self._tracker = PositionTracker(self._tracker.order, self._tracker.rank, self.batch_size, advancing=True)


class TFRecordDataset(_PackageDataset):
    """`tfrecord.torch.dataset.TFRecordDataset`, with a length, ranks and remote URLs.

    Any `shuffle_queue_size` turns shuffling on. Compression is told from the file, whatever `compression_type` says.
    `options` are ShardedIterableDataset's batch_size, drop_last, even, seed, rank, world_size and storage_options.
    """

    def __init__(
        self,
        data_path: _Path,
        index_path: _Path | None = None,
        description: _Description = None,
        shuffle_queue_size: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        sequence_description: _Description = None,
        compression_type: str | None = None,
        **options: Any,
    ) -> None:
        parse = _parser(description, sequence_description, transform, compression_type)
        catalog = _open(data_path, index_path, options.get("storage_options"))
        super().__init__(catalog, parse, bool(shuffle_queue_size), options)


class MultiTFRecordDataset(_PackageDataset):
    """`tfrecord.torch.dataset.MultiTFRecordDataset`, with the additions of TFRecordDataset. It always shuffles.

    With `infinite`, a pass goes on from epoch to epoch, and each split gives exactly its share of every epoch; `len`
    is that of one epoch. Without it, a pass gives every record once.
    """

    def __init__(
        self,
        data_pattern: str,
        index_pattern: str | None,
        splits: Mapping[str, float],
        description: _Description = None,
        shuffle_queue_size: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        sequence_description: _Description = None,
        compression_type: str | None = None,
        infinite: bool = True,
        **options: Any,
    ) -> None:
        parse = _parser(description, sequence_description, transform, compression_type)
        weights = {}
        for split, weight in Mix(splits).weights.items():
            index_path = None if index_pattern is None else str(index_pattern).format(split)
            if weight:
                catalog = _open(str(data_pattern).format(split), index_path, options.get("storage_options"))
                weights[catalog] = weight if infinite else catalog.manifest.records
        super().__init__(Mix(weights), parse, True, options)
        self.infinite, self._lapped = infinite, False

    def __iter__(self) -> Iterator[Any]:
        first, self._lapped = super().__iter__(), False
        begun = self._tracker.last_start
        return self._endless(first, begun.epoch) if self.infinite and begun else first

    def state_dict(self, steps: int | None = None, *, num_workers: int | None = None) -> dict[str, Any]:
        if self._lapped and steps is None:
            raise UsageError(
                "an endless pass cannot be saved once it is past its first epoch. Loop over StreamLoader(dataset), "
                "which gives an epoch a pass, and save its state."
            )
        return super().state_dict(steps, num_workers=num_workers)

    def _endless(self, first: Iterator[Any], epoch: int) -> Iterator[Any]:
        yield from first
        later = copy.copy(self)
        later.infinite, self._lapped = False, True
        order, rank = self._tracker.order, RankFinder(self._tracker.rank())
        for lap in count(1):
            # This worker's alone, since each laps in its own time.
            later._tracker = PositionTracker(order, rank, self.batch_size, epoch=epoch + lap * _LAP)
            records = iter(later)
            try:
                yield next(records)
            except StopIteration:  # there are more workers than batches, and this one never gets any
                return
            yield from records


def _open(data_path: _Path, index_path: _Path | None, options: Mapping[str, Any] | None) -> Catalog:
    if index_path is None:
        catalog = open_catalog(data_path, storage_options=options)
        if FORMATS[catalog.manifest.format] is not TFRECORD:
            raise DataError(f"{catalog.data.url} is not TFRecord. Read it with ShardedIterableDataset.")
        return catalog
    store, entry = _one_file(data_path, options)
    found = describe(store, entry, thorough=False, known=_one_file(index_path, options))
    return Catalog.in_place(store, TFRECORD.name, (RECORD_COLUMN,), [found])


def _one_file(path: _Path, options: Mapping[str, Any] | None) -> tuple[Store, Entry]:
    store, entries = expand(path, options)
    if len(entries) != 1:
        raise UsageError(
            f"one text index describes one file, but {len(entries)} match in {store.url}. Name one file, or pass "
            "index_path=None to read them all."
        )
    return store, entries[0]


def _parser(context: _Description, sequences: _Description, transform: Any, compression: str | None) -> _Parser:
    if compression not in (None, "gzip", "zlib"):
        raise UsageError(f"compression_type must be 'gzip', 'zlib' or None, not {compression!r}.")
    if transform is not None and not callable(transform):
        raise UsageError(f"transform must be a function of one record, not {transform!r}.")
    return _Parser(_kinds(context), None if sequences is None else _kinds(sequences), transform)


def _kinds(description: _Description) -> dict[str, str | None]:
    if isinstance(description, str):
        raise UsageError(f"a description is a list of keys or a dict. Write [{description!r}].")
    kinds = dict(description) if isinstance(description, Mapping) else dict.fromkeys(description or ())
    for key, kind in kinds.items():
        if kind is not None and kind not in _KINDS.values():
            raise UsageError(f"feature {key!r} is described as {kind!r}. Choose from 'byte', 'float' and 'int'.")
    return kinds


@dataclass(frozen=True)
class _Parser:
    """An empty description asks for every feature."""

    context: Mapping[str, str | None]
    sequences: Mapping[str, str | None] | None
    transform: Callable[[Any], Any] | None

    @property
    def may_be_random(self) -> bool:
        return self.transform is not None

    def __call__(self, record: Mapping[str, bytes]) -> Any:
        message = parse_record(record[RECORD_COLUMN.name], thorough=False)
        if message is None:
            raise DataError(
                "it is not a tf.train.Example or SequenceExample. ShardedIterableDataset can give its bytes."
            )
        parsed: Any = {
            key: _value(found, key, kind) for key, kind, found in _asked(message.context.feature, self.context)
        }
        if self.sequences is not None:
            lists = _asked(message.feature_lists.feature_list, self.sequences)
            parsed = parsed, {key: [_value(step, key, kind) for step in found.feature] for key, kind, found in lists}
        elif not self.context and len(message.feature_lists.feature_list):
            raise DataError(
                "it has feature lists. Pass sequence_description=[] for them, or a description to skip them."
            )
        return parsed if self.transform is None else self.transform(parsed)


def _asked(features: Any, kinds: Mapping[str, str | None]) -> Iterator[tuple[str, str | None, Any]]:
    for key, kind in (kinds or dict.fromkeys(features)).items():
        if key not in features:
            raise KeyError(f"the record has no feature {key!r}, only {sorted(features)}")
        yield key, kind, features[key]


def _value(feature: Any, key: str, kind: str | None) -> Any:
    name = feature.WhichOneof("kind")
    if name is None:
        return None
    if kind is not None and kind != _KINDS[name]:
        raise TypeError(f"feature {key!r} is described as {kind!r}, but it is {_KINDS[name]!r}")
    values = getattr(feature, name).value
    if name != "bytes_list":
        values = values[:] if len(values) < 32 else values  # NumPy is quicker with a list, if it is short
        return np.array(values, np.float32 if name == "float_list" else np.int64)
    if len(values) == 1:
        return values[0]
    # NumPy's fixed-width strings would lose the zero bytes at the end of a value.
    return np.array(list(values), object if any(value.endswith(b"\0") for value in values) else bytes)
