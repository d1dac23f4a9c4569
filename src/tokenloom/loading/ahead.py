"""Plans and makes large batches while the model works. In a tight loop a thread only costs time, so none is started.

Transforms, device copies and the loader's position stay with the thread that iterates.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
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
        self._planner = ThreadPoolExecutor(1, "tokenloom-planner")
        self._worthwhile = False

    def pace(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """The same blocks, timed. Where that is safe, the next is planned while this one is taken."""
        block, slow = next(blocks, None), False
        while block is not None:
            # Remote shards are asked for and let go as batches are made, which is the iterating thread's business.
            local = not any(source.view.store.remote for source in block.placement.sources)
            self._worthwhile = slow and local and _values_a_batch(block) >= _LEAST_VALUES
            early = self._worthwhile and block.schedule.plan.stateless and not block.final
            planning, started = self._planner.submit(_next_ready, blocks) if early else None, time.perf_counter()
            yield block
            slow = time.perf_counter() - started > _LEAST_SECONDS * len(block)
            block = planning.result() if planning else next(blocks, None)

    def maker(self, block: Block) -> Make:
        """What to call in place of `Output.batch`, for each of the block's batches in turn."""
        if not self._worthwhile:
            return self._output.batch
        size = min(int(ceil_div(_VALUES_AHEAD, _values_a_batch(block))), _MOST_AHEAD)
        return _Bursts(self._output, self._thread, size).batch

    def close(self) -> None:
        """Wait for the threads to end."""
        for thread in (self._thread, self._planner):
            try:  # noqa: SIM105 (a loop that was left can be closed when the modules are gone)
                thread.shutdown()
            except RuntimeError:
                pass  # The garbage collector closed the loop from that very thread.


def _values_a_batch(block: Block) -> int:
    return int(block.placement.first_cells[-1]) * (block.placement.contents.width or 1) // max(len(block), 1)


def _next_ready(blocks: Iterator[Block]) -> Block | None:
    if block := next(blocks, None):
        block.fill.arrays(0)  # The first batch of a block also lists the pieces of the others.
    return block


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
