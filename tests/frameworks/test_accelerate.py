"""Accelerate on two processes: the example, and every way that `prepare()` can wrap a stock loader."""

from itertools import product

import pytest
import torch
from torch.utils.data import DataLoader

from shardstream import ShardedIterableDataset, StreamLoader, UsageError
from tests.frameworks.watching import BATCH, TRAIN, assert_whole, ids_of, order, run_example, seen

accelerate = pytest.importorskip("accelerate")

DISPATCH = [None, True, False]
WAYS = list(product(DISPATCH, [0, 2]))


def accelerator_with(dispatch):
    return accelerate.Accelerator(dataloader_config=accelerate.DataLoaderConfiguration(dispatch_batches=dispatch))


def outcome(accelerator, loader):
    """The batches that a loop gets, and the message that ends it, if any."""
    batches, message = [], None
    try:
        for batch in loader:
            batches.append(ids_of(batch["x"]))
    except UsageError as error:
        message = str(error)
    accelerator.wait_for_everyone()
    return batches, message


def try_every_way(url):
    outcomes = {}
    for dispatch, workers in WAYS:
        accelerator = accelerator_with(dispatch)
        dataset = ShardedIterableDataset(url, batch_size=BATCH, shuffle=True)
        stock = DataLoader(dataset, BATCH, num_workers=workers)
        outcomes["prepared", dispatch, workers] = outcome(accelerator, accelerator.prepare(stock))
        outcomes["left out", dispatch, workers] = outcome(accelerator, stock)
        fast = accelerator.prepare(StreamLoader(dataset, num_workers=workers, device=accelerator.device))
        outcomes["StreamLoader", dispatch, workers] = outcome(accelerator, fast)
    outcomes["skipped"] = outcome(accelerator, accelerator.skip_first_batches(DataLoader(dataset, BATCH), 3))
    for dispatch in DISPATCH:
        accelerator = accelerator_with(dispatch)
        unsplit = ShardedIterableDataset(url, batch_size=2 * BATCH, drop_last=True, rank=0, world_size=1)
        outcomes["unsplit", dispatch] = outcome(accelerator, accelerator.prepare(DataLoader(unsplit, BATCH)))
    return outcomes


@pytest.fixture(scope="module")
def outcomes(on_ranks, train_url):
    return on_ranks(2, try_every_way, train_url)


@pytest.mark.parametrize(("dispatch", "workers"), WAYS)
def test_a_prepared_loader_is_refused_on_every_rank_before_its_first_batch(outcomes, dispatch, workers):
    for rank in outcomes:
        batches, message = rank["prepared", dispatch, workers]
        assert batches == []
        assert "Leave the loader out of prepare()" in message and "StreamLoader" in message


@pytest.mark.parametrize("fix", ["left out", "StreamLoader"])
@pytest.mark.parametrize(("dispatch", "workers"), WAYS)
def test_the_fixes_that_the_message_names_give_every_id(outcomes, fix, dispatch, workers):
    (first, message), (second, other_message) = (rank[fix, dispatch, workers] for rank in outcomes)
    assert message is other_message is None
    assert len(first) == len(second)
    assert_whole(first + second, TRAIN, pads=1)


def test_skip_first_batches_is_refused_too(outcomes):
    assert all(rank["skipped"][0] == [] and "StreamLoader" in rank["skipped"][1] for rank in outcomes)


@pytest.mark.parametrize("dispatch", DISPATCH)
def test_accelerate_may_split_a_dataset_that_does_not_split_itself(outcomes, dispatch):
    batches = [batch for rank in outcomes for batch in rank["unsplit", dispatch][0]]
    assert_whole(batches, TRAIN - TRAIN % (2 * BATCH), pads=0)


@pytest.fixture(scope="module")
def unbroken(on_ranks, train_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    on_ranks(2, run_example, "accelerate_train", folder / "log", train_url, "--checkpoints", folder, "--save-every", 5)
    return folder


def resume(on_ranks, world_size, url, checkpoint, folder):
    options = ["--checkpoints", folder, "--save-every", 5, "--resume", checkpoint]
    on_ranks(world_size, run_example, "accelerate_train", folder / "log", url, *options)
    return seen(folder / "log", world_size)


def test_the_example_trains_on_every_id_in_a_new_order_each_epoch(unbroken, train_url):
    for number, rank in enumerate(seen(unbroken / "log", 2)):
        assert rank.steps == order(train_url, 0, number, 2) + order(train_url, 1, number, 2)


@pytest.mark.parametrize(("epoch", "step"), [(0, 5), (0, 10), (1, 5)])
def test_load_state_continues_the_unbroken_run(on_ranks, unbroken, train_url, tmp_path, epoch, step):
    resumed = resume(on_ranks, 2, train_url, unbroken / f"epoch-{epoch}-step-{step}", tmp_path)
    assert [rank.steps for rank in resumed] == [rank.steps[10 * epoch + step :] for rank in seen(unbroken / "log", 2)]
    ours, theirs = (torch.load(folder / "epoch-1-step-10" / "optimizer.bin") for folder in (tmp_path, unbroken))
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


def test_load_state_on_three_processes(on_ranks, unbroken, train_url, tmp_path):
    resumed = resume(on_ranks, 3, train_url, unbroken / "epoch-1-step-5", tmp_path)
    before = [batch for rank in seen(unbroken / "log", 2) for batch in rank.steps[10:15]]
    assert_whole(before + [batch for rank in resumed for batch in rank.steps], TRAIN, pads=0)
