"""The errors shardstream raises. Each message names the place, the cause and the fix.

Every error takes its message as the only argument, so it survives the trip from a worker process or machine.
"""

import re


class ShardstreamError(Exception):
    """The base of every error that shardstream raises on purpose."""


class UsageError(ShardstreamError, ValueError):
    """An argument, or a combination of them, cannot work. The command line exits with 2 for these alone."""


class DataError(ShardstreamError, ValueError):
    """A source or dataset is empty, ambiguous, past a limit, or not what it was taken for."""


class DamagedError(DataError):
    """Stored bytes fail a checksum, or differ from what the manifest says of them."""


class SchemaError(DataError):
    """A value does not fit its column, or two types cannot be joined without loss."""


class CheckpointError(ShardstreamError, ValueError):
    """A checkpoint is damaged, or belongs to another dataset or order."""


class TransformError(ShardstreamError):
    """A decoder or the user's transform failed on the record or input that the message names."""

    @property
    def record_id(self) -> int | None:
        """The `__id__` of the record that a dataset failed on. It is None for a whole batch, and in a build."""
        # It is read from the message, as torch's DataLoader passes on nothing else from a worker, and adds a traceback.
        message = str(self).rpartition(f"\n{__name__}.TransformError: ")[2]
        found = re.match(r"(?:the transform|a decoder) [\w ]+? record (\d+) \(", message)
        return int(found[1]) if found else None


class BuildError(ShardstreamError):
    """A build cannot start or finish. Published data is untouched."""


class WorkerError(ShardstreamError, RuntimeError):
    """A loader's worker died, or missed its deadline."""


class StoreError(ShardstreamError, OSError):
    """A request to the store failed for good."""


class NotFoundError(StoreError, FileNotFoundError):
    """The object, folder or bucket does not exist."""


class AccessError(StoreError, PermissionError):
    """The store refused the credentials, or there are none."""
