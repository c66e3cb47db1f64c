"""ShardWriter: write a dataset from a Python loop."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shardstream.building.commit import check_appendable, clean_up, newest_manifest, no_records, publish_records
from shardstream.building.driver import BuildResult
from shardstream.building.frames import arrow_batches, columns_table, copy_batch, is_frame
from shardstream.building.inference import Converter
from shardstream.building.plan import FIRST_KEY, BuildId, newest_plan
from shardstream.building.receipts import ReceiptStore, new_attempt
from shardstream.building.records import BATCH_BYTES, RecordBuffer
from shardstream.building.resuming import check_no_foreign_files, check_writable
from shardstream.building.settings import DEFAULT_SHARD_SIZE, OutputSettings
from shardstream.building.shards import Destination, ShardSink
from shardstream.columns.errors import ConversionError
from shardstream.errors import BuildError, SchemaError, ShardstreamError, UsageError
from shardstream.storage import Store


class ShardWriter:
    """Write records to a new dataset, or with `append=True` to a new version of one.

    Use it in a `with` block. The dataset appears when the block ends, and not at all if it ends with an exception.
    Records are copied when written and converted in batches, so one that breaks the schema raises from a later
    `write` or at the block's end, with its number. `result` is set once the dataset is published.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        format: str = "tfrecord",
        *,
        schema: Any = None,
        shard_size: int | str = DEFAULT_SHARD_SIZE,
        compression: str | None = None,
        raw_arrays: bool = False,
        text_index: bool = False,
        append: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.result: BuildResult | None = None
        self._store = Store(out, storage_options)
        self._output = OutputSettings(format, shard_size, compression, schema, raw_arrays, text_index)
        self._id = BuildId.new(secrets.token_hex(6) if append else FIRST_KEY, 0)
        self._marker = self._id.folder  # an empty file that shows whose the shards are, should this process be killed
        self._converter = Converter(self._output.schema, raw_arrays=self._output.raw_arrays)
        self._sink = ShardSink(Destination(self._store, self._id, 0, new_attempt()), self._output, self._converter)
        self._buffer = RecordBuffer()
        self._count = 0  # records converted
        self._state = "new"  # then "open", perhaps "failed", and "closed"
        self._lock = threading.Lock()

    def __enter__(self) -> ShardWriter:
        if self._state != "new":
            raise UsageError("a ShardWriter can be entered only once. Make a new one, with append=True to add records.")
        store = self._store
        check_writable(store)
        if manifest := newest_manifest(store):
            check_appendable(store, manifest, self._id.key, self._output.format)
        elif (plan := newest_plan(store, FIRST_KEY, 0)) and ReceiptStore(store, plan.id).holds_records():
            raise BuildError(f"{store.url} holds an unfinished build. Finish it, delete it, or choose another folder.")
        else:
            check_no_foreign_files(store)
        store.create(self._marker, b"")
        self._state = "open"
        return self

    def write(self, record: Any) -> None:
        """Add one record, or all the rows of a frame or an Arrow table. A dict is one record: see `write_batch`."""
        with self._lock:
            if self._state != "open":
                raise self._unusable()
            batches = None if isinstance(record, Mapping) else arrow_batches(record)
            if batches is None:
                if not isinstance(record, Mapping):
                    number = self._count + len(self._buffer.records)
                    raise SchemaError(f"record {number} is a {type(record).__name__}. Write a dict of columns.")
                self._buffer.add(record)
                if not self._buffer.full:
                    return
            self._state = "failed"  # until these records are safe: the caller may catch the error and carry on
            self._flush()
            for batch in batches or ():
                step = max(1, BATCH_BYTES * len(batch) // max(batch.nbytes, 1))
                for start in range(0, len(batch), step):
                    self._pass_on(self._converter.from_arrow(copy_batch(batch.slice(start, step)), self._place))
            self._state = "open"

    def write_batch(self, batch: Any) -> None:
        """Add a record for each row of a dict of columns (lists, arrays or tensors), a frame or an Arrow table."""
        try:
            table = columns_table(batch) if isinstance(batch, Mapping) else batch
        except ConversionError as error:
            raise SchemaError(f"write_batch was given {error}.") from error
        if not (isinstance(table, pa.Table | pa.RecordBatch) or is_frame(table)):
            raise SchemaError(
                f"write_batch takes a dict of columns, a frame or an Arrow table, not a {type(batch).__name__}. Give "
                "single records to write()."
            )
        self.write(table)

    def _unusable(self) -> ShardstreamError:
        if self._state == "failed":
            return BuildError("an earlier write failed and lost records, so this ShardWriter publishes nothing.")
        return UsageError("this ShardWriter is not open. Use it as `with ShardWriter(...) as writer:`.")

    def _place(self, row: int) -> str:
        return f"record {self._count + row}"

    def _flush(self) -> None:
        if records := self._buffer.take():
            self._pass_on(self._converter.from_records(records, self._place))

    def _pass_on(self, batch: pa.RecordBatch) -> None:
        self._count += len(batch)
        self._sink.write(batch)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:
            try:
                if error is None:
                    self._publish()
                else:
                    self._discard()
            finally:
                self._state = "closed"

    def _publish(self) -> None:
        try:
            if self._state != "open":
                raise self._unusable()
            self._flush()
            if not self._count:
                raise no_records("write() was never given one")
            self._sink.finish()
        except BaseException:
            self._discard()
            raise
        states, settings = [self._converter.state()], {"source": "ShardWriter", **self._output.to_json()}
        try:
            manifest = publish_records(
                self._store, self._id, 0, self._output.format, states, self._sink.shards, settings=settings
            )
        except (BuildError, SchemaError):  # a refusal; after any other error the manifest may exist
            self._discard()
            raise
        clean_up(self._store, self._id, manifest)
        self.result = BuildResult.of(self._store, "published", manifest, self._id)

    def _discard(self) -> None:
        self._sink.discard()
        with suppress(ShardstreamError):
            self._store.delete([self._marker])
