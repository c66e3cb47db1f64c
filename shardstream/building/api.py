"""`shardstream.build`: check the arguments, find or make the plan, run it, commit."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

from shardstream.building.code import Code
from shardstream.building.commit import clean_up, newest_manifest
from shardstream.building.driver import BuildResult, Driver, Progress
from shardstream.building.engines import Placement
from shardstream.building.finishing import commit_build
from shardstream.building.inputs import Input
from shardstream.building.plan import FIRST_KEY, TaskList
from shardstream.building.resuming import BuildRequest, check_writable
from shardstream.building.settings import DEFAULT_SHARD_SIZE, OutputSettings
from shardstream.building.sizing import Sizing
from shardstream.building.sources.options import SourceOptions
from shardstream.building.tasks import BuildJob, JobSettings
from shardstream.errors import StoreError, UsageError
from shardstream.formats.traits import SHARD_FORMATS
from shardstream.manifest import Manifest
from shardstream.runtime.arguments import parse_size, whole_number
from shardstream.storage import Store

LIGHT_BYTES = 16 * 2**20  # copying less than this takes less time than starting workers


def build(
    source: Any,
    out: str | os.PathLike[str],
    format: str = "tfrecord",
    *,
    transform: str | Callable[..., Any] | None = None,
    batch_transform: str | Callable[..., Any] | None = None,
    schema: Any = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    compression: str | None = None,
    raw_arrays: bool = False,
    text_index: bool = False,
    shuffle: bool = False,
    seed: int = 0,
    append: bool = False,
    allow_repeats: bool = False,
    max_errors: int = 0,
    restart: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    engine: str = "local",
    address: str | None = None,
    task_index: int | None = None,
    task_count: int | None = None,
    task_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[Progress], None] | None = None,
    **source_options: Any,
) -> BuildResult:
    """Write `source` as a dataset in `out`, which appears whole or not at all. To recover, call this again.

    The arguments are the flags of `shardstream build`, and `source_options` are those that say how to read the input,
    such as `label_from_folder=True`. `source` can also be a list of records, a map-style dataset or an Arrow table.
    """
    if allow_repeats and not append:
        raise UsageError("--allow-repeats is for --append. Pass both, or neither.")
    store = Store(out, storage_options)
    layout = OutputSettings.checked(format, shard_size, compression, schema, raw_arrays, text_index)
    placement = Placement.checked(engine, workers, address, task_index, task_count)
    given = Input.checked(source, _source_options(source_options), storage_options)
    recipe = JobSettings(
        layout,
        _transform(transform, batch_transform),
        batched=batch_transform is not None,
        seed=whole_number("--seed", seed) if shuffle else None,
        max_errors=whole_number("--max-errors", max_errors),
        source_code=given.code,
        source_object=given.held,
        storage_options=given.worker_options,
    )
    _warn_of_slips(store, format, seed if not shuffle else 0)
    task_bytes = None if task_size is None else parse_size(task_size, "the task size")
    sizing = Sizing(layout.shard_bytes, task_bytes, not (recipe.transform or given.computed), bool(shuffle))
    run = _BuildRun(store, given, recipe, sizing, placement, progress or (lambda _: None))
    return run.start(append=append, allow_repeats=allow_repeats, restart=restart, dry_run=dry_run)


def _warn_of_slips(out: Store, format: str, unused_seed: int) -> None:
    if unused_seed:
        warnings.warn("--seed does nothing without --shuffle: the records keep the input's order.", stacklevel=3)
    named = SHARD_FORMATS.get(out.url.lower().rpartition(".")[2])
    if named and named.name != format:
        advice = f"For {named.title}, add --format {named.name}."
        warnings.warn(f"{out.url} will be a folder of {format} shards. {advice}", stacklevel=3)


def _source_options(options: Mapping[str, Any]) -> SourceOptions:
    if unknown := sorted(options.keys() - {field.name for field in fields(SourceOptions)}):
        raise TypeError(f"build() got an unexpected keyword argument {unknown[0]!r}")
    return SourceOptions(**options)


def _transform(of_records: Any, of_batches: Any) -> Code | None:
    if of_records is not None and of_batches is not None:
        raise UsageError("give --transform or --batch-transform, not both. One function can do the work of the two.")
    target = of_batches if of_records is None else of_records
    return None if target is None else Code.of(target)


def _already_done(request: BuildRequest, manifest: Manifest | None) -> BuildResult | None:
    done = request.finished(manifest)
    if done is None or manifest is None:
        return None
    if not request.dry_run:
        clean_up(request.store, done, manifest)
    return BuildResult.of(request.store, "unchanged", manifest, done)


@dataclass(frozen=True)
class _BuildRun:
    store: Store
    input: Input
    recipe: JobSettings
    sizing: Sizing
    placement: Placement
    progress: Callable[[Progress], None]

    def settings(self) -> dict[str, Any]:
        """All that shapes the records. How and where the build runs, and how many errors it allows, may change."""
        recipe = self.recipe
        settings: dict[str, Any] = {"source": self.input.name, "source_code": self.input.digest}
        settings |= recipe.layout.to_json()
        if recipe.transform:
            name = "batch_transform" if recipe.batched else "transform"
            settings |= {name: recipe.transform.name, f"{name}_code": recipe.transform.digest}
        settings |= {"shuffle": recipe.seed is not None, "seed": recipe.seed, "task_size": self.sizing.task_bytes}
        settings |= asdict(self.input.options)
        return {name: value for name, value in settings.items() if value is not None and value is not False}

    def start(self, *, append: bool, allow_repeats: bool, restart: bool, dry_run: bool) -> BuildResult:
        store, recipe = self.store, self.recipe
        check_writable(store)
        self.input.check_apart_from(store)
        request = BuildRequest(
            store,
            self.input.append_key() if append else FIRST_KEY,
            self.settings(),
            self._list_source,
            restart=restart,
            allow_repeats=allow_repeats,
            one_of_many=self.placement.share[1] > 1,
            dry_run=dry_run,
            on_wait=partial(self.progress, Progress("waiting for the plan")),
        )
        manifest = newest_manifest(store)
        if result := _already_done(request, manifest):
            return result
        placement = self._workable_placement()
        try:
            plan = request.plan(manifest)
        except StoreError:
            # A quicker run of the same build may have finished, and cleared away what this one was writing.
            if result := _already_done(request, newest_manifest(store)):
                return result
            raise
        del request  # with the listing, which can be large
        if dry_run:
            return BuildResult.unfinished(store, plan, dry_run=True, input_format=plan.source.get("kind"))
        light = self.sizing.plain and sum(plan.weights) < LIGHT_BYTES
        engine = placement.start(BuildJob(store, plan, recipe), plain=self.sizing.plain, light=light)
        driver = Driver(store, plan, engine, self.placement.share, self.progress, recipe.max_errors)
        manifest = driver.finish("building", partial(commit_build, driver))
        if manifest is None:
            return BuildResult.unfinished(store, plan)
        clean_up(store, plan.id, manifest)
        return BuildResult.of(store, "published", manifest, plan.id)

    def _list_source(self) -> TaskList:
        self.progress(Progress("planning"))
        return self.input.task_list(self.recipe, self.sizing, self.store)

    def _workable_placement(self) -> Placement:
        """Whoever asked for no number of workers gets one process, where the others could not be given the work."""
        placement, transform, held = self.placement, self.recipe.transform, self.input.held
        if placement.engine != "local" or placement.workers is not None:
            return placement
        if held is not None and self.sizing.plain:
            return replace(placement, workers=1)  # copying the data to a worker is as much work as writing it
        if held is not None or (transform and not isinstance(transform.target, str)):
            import cloudpickle

            try:
                cloudpickle.dumps((transform, held))
            except Exception as error:
                warnings.warn(
                    f"building in one process: the transform or source cannot be pickled ({error}).", stacklevel=4
                )
                return replace(placement, workers=1)
        return placement
