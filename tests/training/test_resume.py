"""Checkpoints through StreamLoader, the stock DataLoader and torchdata."""

import copy
import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardstream import CheckpointError, Mix, Shuffle, TransformError, UsageError
from tests.support.datasets import numbered
from tests.training.loading import add_noise, dataset, fail_on_37, fast, numbers, real, stock

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SMALL_BUFFER = Shuffle(20_000)


def through_json(state):
    text = json.dumps(state)
    assert len(text) < 2000
    return json.loads(text)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_at_every_step_resumes_the_unbroken_run(hundred, workers):
    def make():
        return fast(dataset(hundred, shuffle=SMALL_BUFFER, transform=add_noise, rank=1, world_size=2), workers)

    def contents(batches):
        return [(batch["n"].tolist(), batch["__pad__"].tolist(), batch["noise"].tolist()) for batch in batches]

    loader, batches = make(), []
    states = [loader.state_dict()]
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    between_epochs, second_epoch = loader.state_dict(), contents(loader)
    for step, state in enumerate(states):
        resumed = make()
        resumed.load_state_dict(through_json(state))
        assert resumed.state_dict() == state
        assert contents(resumed) == contents(batches[step:])
        assert resumed.state_dict() == between_epochs
    assert contents(resumed) == second_epoch != contents(batches)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_stock_loader_resumes_from_the_steps_that_the_loop_counted(hundred, workers):
    train = dataset(hundred, shuffle=SMALL_BUFFER)
    train.set_epoch(3)
    unbroken, seen, state = numbers(stock(train, workers)), [], train.state_dict(steps=0)
    for steps in (4, 1, 8):
        train = dataset(hundred, shuffle=SMALL_BUFFER)
        train.load_state_dict(through_json(state))
        train.set_epoch(3)
        seen += numbers(islice(stock(train, workers), steps))
        state = train.state_dict(steps=steps)
    assert seen == unbroken
    with pytest.raises(UsageError, match="steps is 13, but this pass has"):
        train.state_dict(steps=13)


def test_a_wrapper_that_reads_ahead_of_a_stream_loader_can_checkpoint(hundred):
    train = dataset(hundred, shuffle=True)
    read_ahead = numbers(fast(train, 2))
    resumed = fast(dataset(hundred, shuffle=True), 2)
    resumed.load_state_dict(train.state_dict(steps=11))
    assert numbers(resumed) == read_ahead[11:]


@pytest.mark.parametrize("loader", [stock, fast])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaded_position_serves_one_pass(hundred, loader, persistent):
    saver = fast(dataset(hundred, shuffle=True), 2)
    list(islice(saver, 10))
    state = saver.state_dict()
    epoch = numbers(saver)
    train = dataset(hundred, shuffle=True)
    resumed = loader(train, 2, persistent_workers=persistent)
    train.load_state_dict(state)
    assert numbers(resumed) == epoch[10:] and len(epoch) == 13
    for _ in range(2):
        assert sorted(real(resumed)) == list(range(101))
    train.load_state_dict(state)
    with pytest.warns(UserWarning, match="discards"):
        train.set_epoch(1)
    assert len(numbers(resumed)) == 13


def run_stages(source, stages, **arguments):
    """Run each (ranks, workers, batch size, steps) from the checkpoint of the one before."""
    state, seen = None, []
    for world_size, workers, batch_size, steps in stages:
        states, lengths = [], set()
        for rank in range(world_size):
            loader = fast(
                dataset(source, batch_size=batch_size, rank=rank, world_size=world_size, **arguments), workers
            )
            if state:
                loader.load_state_dict(state)
            batches = list(islice(loader, steps))
            seen += batches
            lengths.add(len(batches))
            states.append(through_json(loader.state_dict()))
        state = states[0]
        assert len(lengths) == 1 and all(other == state for other in states)
    return seen


def test_resuming_on_other_topologies_repeats_and_loses_nothing(tmp_path, format):
    source = numbered(tmp_path, [400, 3, 600], format, filler_bytes=200)
    seen = run_stages(source, [(4, 2, 8, 7), (2, 3, 5, 31), (3, 0, 16, None)], shuffle=Shuffle(60_000))
    assert sorted(real(seen)) == list(range(1003))


@pytest.mark.parametrize("second_world_size", [2, 3])
def test_a_mixture_keeps_its_quotas_across_a_resume(tmp_path, second_world_size):
    large, small = numbered(tmp_path / "a", [900]), numbered(tmp_path / "b", [100], "parquet", first=900)
    stages = [(2, 2, 8, 20), (second_world_size, 2, 8, None)]
    counts = Counter(real(run_stages(Mix({large: 70, small: 30}), stages, shuffle=Shuffle(8000))))
    assert Counter(counts[n] for n in range(900)) == {1: 700, 0: 200}
    assert {counts[n] for n in range(900, 1000)} == {3}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("large"), [2000] * 2, filler_bytes=2000)


def test_bytes_before_the_first_batch_do_not_grow_with_the_position(large):
    buffer = Shuffle(200_000)
    for steps in (1, 50, 100):
        saver = fast(dataset(large, shuffle=buffer, rank=0, world_size=4), 2)
        saver.skip(steps)
        resumed = fast(dataset(large, shuffle=buffer, rank=0, world_size=2))
        resumed.load_state_dict(saver.state_dict())
        next(iter(resumed))
        assert 0 < resumed.stats()["bytes"] < 2 * buffer.buffer_bytes


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_gives_the_right_ids_and_does_not_fetch_what_it_jumps(large, workers):
    def make():
        return fast(dataset(large, batch_size=32, shuffle=Shuffle(200_000)), workers)

    whole, loader, seen = make(), make(), []
    unbroken = numbers(whole)
    for batch in loader:
        seen += numbers([batch])
        if len(seen) == 3:
            loader.skip(100)
            assert loader.state_dict()["stages"][0][3] == 103
    assert seen == unbroken[:3] + unbroken[103:]
    assert loader.stats()["bytes"] < 0.55 * whole.stats()["bytes"]
    assert loader.stats()["records"] == 25 * 32
    loader.skip(10**6)
    assert numbers(loader) == [] and loader.dataset.epoch == 2


def test_only_a_complete_pass_advances_the_epoch(hundred):
    loader = fast(dataset(hundred, shuffle=True))
    started = numbers(islice(loader, 3))
    first = numbers(islice(loader, len(loader)))
    assert first[:3] == started and numbers(loader) != first and loader.dataset.epoch == 2
    loader.dataset.set_epoch(0)
    assert numbers(loader) == first


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_resumes_on_the_same_topology(hundred, workers):
    def make(epoch):
        train = dataset(hundred, shuffle=SMALL_BUFFER, transform=add_noise)
        train.set_epoch(epoch)
        return StatefulDataLoader(train, batch_size=8, num_workers=workers)

    loader, states, noise = make(5), [], []
    for batch in loader:
        noise.append(batch["noise"].tolist())
        states.append(loader.state_dict())
    for step in (0, 3, 10, 11):
        resumed = make(0)
        resumed.load_state_dict(states[step])
        rest = [batch["noise"].tolist() for batch in islice(resumed, 1)]
        second = make(0)
        second.load_state_dict(resumed.state_dict())
        assert rest + [batch["noise"].tolist() for batch in second] == noise[step + 1 :]
        second.dataset.set_epoch(6)
        assert sorted(real(second)) == list(range(101))
    next_epoch = make(6)
    next_epoch.load_state_dict(loader.state_dict())
    assert numbers(next_epoch) == numbers(make(6))


def test_a_checkpoint_of_other_data_is_refused(hundred, thousand):
    state = fast(dataset(hundred)).state_dict()
    with pytest.raises(CheckpointError, match="fingerprint"):
        fast(dataset(thousand)).load_state_dict(state)
    state = dataset(Mix({hundred: 1, thousand: 1})).state_dict(steps=np.int64(0))
    with pytest.raises(CheckpointError, match="weights"):
        dataset(Mix({hundred: 1, thousand: 2})).load_state_dict(state)


def test_state_dict_does_not_guess_how_far_workers_have_read(hundred):
    train = dataset(hundred)
    next(iter(stock(train, 2)))
    with pytest.raises(UsageError, match="steps=n"):
        train.state_dict()


def test_steps_are_refused_where_they_cannot_be_turned_into_records(hundred):
    for batch_size, message in ((None, "how many records a step takes"), (20, "same batch_size")):
        train = dataset(hundred, batch_size=batch_size)
        list(islice(DataLoader(train, batch_size=10), 5))
        with pytest.raises(UsageError, match=message):
            train.state_dict(steps=5)
    train.set_epoch(1)
    with pytest.raises(UsageError, match="Save before set_epoch"):
        train.state_dict(steps=2)


def test_skip_after_an_error_goes_on_past_the_bad_batch(hundred):
    loader, seen = fast(dataset(hundred, transform=fail_on_37)), []
    with pytest.raises(TransformError):
        seen.extend(loader)
    loader.skip(1)
    assert real([*seen, *loader]) == [*range(32), *range(40, 101)]


def test_a_copy_of_a_dataset_does_not_use_up_its_position(hundred):
    loader = fast(dataset(hundred))
    loader.skip(10)
    list(fast(copy.copy(loader.dataset)))
    assert real(loader) == list(range(80, 101))


@pytest.mark.filterwarnings("error:set_epoch")
@pytest.mark.parametrize("run", [fast, stock])
def test_set_epoch_warns_only_when_it_discards_a_loaded_checkpoint(hundred, run):
    def loaded(steps):
        train = dataset(hundred)
        train.set_epoch(1)
        train.load_state_dict(train.state_dict(steps, num_workers=0))
        return train

    for steps, epoch, fate in [(0, 0, "repeated"), (3, 0, "repeated"), (3, 2, "left out")]:
        train = loaded(steps)
        train.set_epoch(1)
        with pytest.warns(UserWarning, match=f"which is in epoch 1, so records will be {fate}"):
            train.set_epoch(epoch)
    loaded(13).set_epoch(2)  # nothing of epoch 1 was left
    for steps in (0, 3):
        train = loaded(steps)
        assert len(list(run(train))) == 13 - steps
        train.set_epoch(0)


def test_a_shuffles_sizes_may_be_text():
    assert Shuffle("1.5MB", block_bytes="64 KB") == Shuffle(3 * 2**19, 2**16)
    with pytest.raises(UsageError, match="buffer_bytes: 'much' is not a size"):
        Shuffle("much")
