"""The DDP example under torchrun: checkpoint, SIGKILL, and resume on three ranks."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.frameworks.launching import torchrun
from tests.frameworks.watching import BATCH, TRAIN, VALID, assert_whole, order, seen

SAVED_AT, KILLED_AT = 4, 6


def files_in(*folders):
    return {path: path.stat().st_mtime_ns for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_url, valid_url):
    folder, temporary = tmp_path_factory.mktemp("ddp"), tmp_path_factory.mktemp("tmp")

    def launch(world_size, workers, log, die_at):
        example = ["-m", "tests.frameworks.watching", die_at, "ddp_resume", folder / log, train_url, valid_url]
        options = ["--checkpoint", folder / "state.pt", "--save-every", SAVED_AT, "--workers", workers]
        return torchrun(world_size, "--log-dir", folder / "torchrun", *example, *options, TMPDIR=str(temporary))

    files = files_in(train_url, valid_url, temporary)
    killed = launch(2, 2, "before", KILLED_AT)
    assert killed.returncode and "SIGKILL" in killed.stdout, killed.stdout
    files_after_kill = files_in(train_url, valid_url, temporary)
    resumed = launch(3, 0, "after", "null")
    assert resumed.returncode == 0, resumed.stdout
    before, after = seen(folder / "before", 2), seen(folder / "after", 3)
    return SimpleNamespace(before=before, after=after, output=resumed.stdout, files=(files, files_after_kill))


def test_a_kill_leaves_nothing_to_clean_up(runs):
    assert runs.files[0] == runs.files[1]


def test_three_ranks_train_on_exactly_what_the_checkpoint_had_not_seen(runs):
    assert all(len(rank.steps) > SAVED_AT for rank in runs.before)  # steps that died with the model must come again
    kept = [batch for rank in runs.before for batch in rank.steps[:SAVED_AT]]
    resumed = [batch for rank in runs.after for batch in rank.train[0]]
    assert_whole(kept + resumed, TRAIN, pads=-(TRAIN - 2 * SAVED_AT * BATCH) % 3)


def test_the_next_epoch_is_whole(runs, train_url):
    assert [rank.train[1] for rank in runs.after] == [order(train_url, 1, rank, 3) for rank in range(3)]
    assert_whole([batch for rank in runs.after for batch in rank.train[1]], TRAIN, pads=-TRAIN % 3)


def test_ranks_keep_in_step_through_training_and_validation_on_skewed_shards(runs):
    assert [rank.shape for rank in runs.after] == [[("train", 4), ("valid", 2), ("train", 7), ("valid", 2)]] * 3
    scores = re.findall(r"epoch (\d): (\d+) of (\d+) right", runs.output)
    assert [(int(epoch), int(records)) for epoch, _, records in scores] == [(0, VALID), (1, VALID)]
    assert int(scores[-1][1]) > 0.8 * VALID
