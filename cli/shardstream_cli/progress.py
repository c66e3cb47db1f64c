"""Progress on stderr: a bar with rate and time left on a terminal, and a plain line now and then anywhere else."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from shardstream_cli.common import note, safe

if TYPE_CHECKING:
    from rich.progress import Progress

PLAIN_LINE_SECONDS = 10
REDRAW_SECONDS = 0.1


class ProgressDisplay:
    """Use as a context manager, and call `update` as often as is convenient. A new label starts a new stage."""

    def __init__(self, unit: str = "records") -> None:
        self._unit = unit
        self._bar: Progress | None = None
        self._label: str | None = None
        self._started = self._printed = 0.0
        self._first = (0.0, 0)
        self._pending = ""

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        elif self._pending:
            note(self._pending)

    def update(self, label: str, done: float, total: float, count: int, detail: str = "") -> None:
        """`done` of `total` is the share of the work, in any measure. `count` is how many of `unit` that made."""
        now = time.monotonic()
        if label != self._label:
            if self._pending:
                note(self._pending)
            self._label, self._started, self._printed, self._first = label, now, float("-inf"), (done, count)
        if not total:  # a stage of unknown length
            if self._printed < self._started:
                note(f"{label} ...")
                self._printed, self._pending = now, ""
            return
        parts = [detail, f"{count:,} {self._unit}"]
        if (elapsed := now - self._started) > 0 and done > self._first[0]:
            left = timedelta(seconds=round(max(total - done, 0) * elapsed / (done - self._first[0])))
            parts += [f"{(count - self._first[1]) / elapsed:,.0f} {self._unit}/s", f"{left} left"]
        share, text = min(done / total, 1.0), ", ".join(filter(None, parts))
        if sys.stderr.isatty() or self._bar is not None:
            self._draw(label, share, text)
            return
        self._pending = f"{label}: {int(share * 100)}%, {text}"
        if now - self._printed >= PLAIN_LINE_SECONDS:
            note(self._pending)
            self._printed, self._pending = now, ""

    def _draw(self, label: str, share: float, text: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                TextColumn("{task.fields[text]}", markup=False),
                console=Console(stderr=True),
                auto_refresh=False,  # a thread of its own would keep `build` from forking its workers
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task("", total=1, text="")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], description=safe(label), completed=share, text=safe(text))
        if (now := time.monotonic()) - self._printed >= REDRAW_SECONDS or share == 1:
            self._printed = now
            self._bar.refresh()
