"""What every format says of a damaged shard or index."""

from collections.abc import Iterable, Iterator
from itertools import islice

from shardstream.errors import DamagedError, DataError
from shardstream.manifest import Shard, checksum_text

RESTORE = "Restore the file from a copy, or write it again."
RESTORE_INDEX = "Restore it from a copy, or run `shardstream index` on the shards to write a new one."
MAX_REPORTS = 100  # for one shard


def missing(place: str) -> DamagedError:
    return DamagedError(f"{place}: the shard is missing. {RESTORE}")


def newer_index(place: str, version: int, known: int) -> DataError:
    return DataError(
        f"{place}: the index has version {version}, and this shardstream reads up to {known}. Upgrade shardstream."
    )


def compare_checksum(place: str, shard: Shard, crc32: int) -> Iterator[str]:
    if shard.checksum not in (None, found := checksum_text(crc32)):
        yield f"{place}: its checksum is {found}, and the manifest says {shard.checksum}. {RESTORE}"


def first_reports(place: str, reports: Iterable[str]) -> Iterator[str]:
    yield from islice(reports := iter(reports), MAX_REPORTS)
    if next(reports, None) is not None:
        yield f"{place}: there is more damage than the {MAX_REPORTS} places listed."
