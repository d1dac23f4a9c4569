"""Makes large batches in a thread while the model works. In a tight loop a thread only costs time, so none is started.

Planning, transforms, device copies and the loader's position stay with the thread that iterates.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from tokenloom.arrays import ceil_div
from tokenloom.loading.batch import Batch
from tokenloom.loading.fill import Fill
from tokenloom.loading.output import Output
from tokenloom.loading.placement import Placement
from tokenloom.loading.schedule import Block

_LEAST_SECONDS = 0.002
"""The time from batch to batch above which a model is taken to be at work."""
_LEAST_VALUES = 1 << 14
"""A smaller batch is made about as quickly as it is handed over."""
_VALUES_AHEAD, _MOST_AHEAD = 1 << 20, 8

Make = Callable[[Placement, Fill, int, Block], Batch]


class Ahead:
    """Serves one loop. A block's batches are made ahead if those of the block before were taken slowly."""

    def __init__(self, output: Output) -> None:
        self._output, self._thread = output, ThreadPoolExecutor(1, "tokenloom-ahead")
        self._slow_after = float("inf")

    def maker(self, block: Block) -> Make:
        """What to call in place of `Output.batch`, for each of the block's batches in turn."""
        now, placement = time.perf_counter(), block.placement
        slow, self._slow_after = now > self._slow_after, now + _LEAST_SECONDS * len(block)
        values = int(placement.first_cells[-1]) * (placement.contents.width or 1) // max(len(block), 1)
        # Remote shards are asked for and let go as batches are made, which is the iterating thread's business.
        if not slow or values < _LEAST_VALUES or any(source.view.store.remote for source in placement.sources):
            return self._output.batch
        return _Bursts(self._output, self._thread, min(int(ceil_div(_VALUES_AHEAD, values)), _MOST_AHEAD)).batch

    def close(self) -> None:
        """Wait for the thread to end."""
        try:  # noqa: SIM105 (a loop that was left can be closed when the modules are gone)
            self._thread.shutdown()
        except RuntimeError:
            pass  # The garbage collector closed the loop from that very thread.


class _Bursts:
    """Waking a thread is much of the wait that is left, so it is given several batches at a time."""

    def __init__(self, output: Output, thread: ThreadPoolExecutor, size: int) -> None:
        self._output, self._bare, self._thread, self._size = output, output.with_transforms([]), thread, size
        self._made: SimpleQueue[Any] = SimpleQueue()
        self._asked = 0
        # Freeing tensors takes as long as handing them over, so the last to let go of them is the thread.
        self._held: deque[list[Any]] = deque(maxlen=size + size // 4 + 2)

    def batch(self, placement: Placement, fill: Fill, index: int, block: Block) -> Batch:
        batch = self._made.get() if index < self._asked else self._bare.batch(placement, fill, index, block)
        if isinstance(batch, BaseException):
            raise batch
        first = max(self._asked, index + 1)
        if first - index - 1 <= self._size // 4 and first < len(block):
            self._asked = min(first + self._size, len(block))
            self._thread.submit(self._make, block, range(first, self._asked))
        return self._output.transformed(batch)

    def _make(self, block: Block, indices: range) -> None:
        try:
            for index in indices:
                batch = self._bare.batch(block.placement, block.fill, index, block)
                self._held.append(list(batch.values()))
                self._made.put(batch)
        except BaseException as error:
            self._made.put(error)
