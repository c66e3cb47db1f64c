"""An object that only the garbage collector can free, and that tells who did."""

import gc
import os
from contextlib import contextmanager


class _Cycle:
    def __init__(self, log):
        self.log, self.itself = log, self

    def __del__(self):
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)


@contextmanager
def garbage(log):
    """It lies uncollected until the block ends. Each process that finalises it adds its id to `log`."""
    gc.disable()
    try:
        _Cycle(log)
        yield
    finally:
        gc.enable()
        gc.collect()
