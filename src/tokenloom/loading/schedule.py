"""Cuts a plan's units into steps, rounds and one rank's batches, and says where any step begins."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Ints, ceil_div, interval_at, ranges, sum_by
from tokenloom.errors import ConfigError
from tokenloom.layouts.plan import Plan, Stretch
from tokenloom.loading.fill import Fill
from tokenloom.loading.placement import Placement, count_targets
from tokenloom.loading.read_ahead import fill_of, read_ahead

# A NumPy call on one index costs as much as on hundreds, so many steps are planned at once, up to these sizes.
_BLOCK_PIECES = 1 << 15
_BLOCK_CELLS = 1 << 25
_BLOCK_BUFFERS = 1 << 9
_BLOCK_GROWTH = 16
_UNITS_COUNTED_AT_ONCE = 1 << 13
_MOST_UNEVEN_EPOCHS = 100_000


class Cursor(NamedTuple):
    """A position between two rounds."""

    epoch: int
    units: int
    """Delivered in this epoch, on all ranks."""
    step: int
    """The step of the next batch."""
    into_step: int = 0
    """How many of those units belong to that step."""
    mark: Any = None


@dataclass
class Schedule:
    """One rank's view of a plan."""

    plan: Plan
    rank: int = 0
    world_size: int = 1
    rounds_per_step: int = 1
    drop_last: bool = False
    skip: frozenset[int] = frozenset()
    _first_steps: list[int] = field(default_factory=lambda: [0])

    def step_units(self, epoch: int) -> int:
        """The units of a full step."""
        return self.plan.round_units(epoch) * self.rounds_per_step

    def units(self, epoch: int) -> int:
        """The units of an epoch that are dealt."""
        size = self.plan.size(epoch)
        return size - size % self.step_units(epoch) if self.drop_last else size

    def steps(self, epoch: int) -> int:
        """The steps of an epoch, skipped ones included."""
        return int(ceil_div(self.units(epoch), self.step_units(epoch)))

    def batches(self, epoch: int) -> int:
        """The batches that a whole epoch gives each rank."""
        rounds = int(ceil_div(self.units(epoch), self.plan.round_units(epoch)))
        skipped = ((step - self.first_step(epoch)) * self.rounds_per_step for step in self.skip)
        return rounds - sum(min(self.rounds_per_step, rounds - first) for first in skipped if 0 <= first < rounds)

    def first_step(self, epoch: int) -> int:
        """The number of an epoch's first step."""
        if self.plan.even:
            return epoch * self.steps(0)
        if epoch > _MOST_UNEVEN_EPOCHS:
            raise ConfigError(f"Epochs of changing length are counted up to {_MOST_UNEVEN_EPOCHS:,}. Ask for less.")
        while len(self._first_steps) <= epoch:
            self._first_steps.append(self._first_steps[-1] + self.steps(len(self._first_steps) - 1))
        return self._first_steps[epoch]

    def cursor_at(self, step: int) -> Cursor:
        """Where a step begins."""
        self.require_batches(0)
        while not self.plan.even and self._first_steps[-1] <= step:
            self.first_step(len(self._first_steps))
        epoch = step // self.steps(0) if self.plan.even else bisect_right(self._first_steps, step) - 1
        return Cursor(epoch, (step - self.first_step(epoch)) * self.step_units(epoch), step)

    def require_batches(self, epoch: int) -> None:
        """Refuse an epoch without steps."""
        if self.steps(epoch) == 0:
            cause = "drop_last leaves no full step" if self.plan.size(epoch) else "the layout gives no rows"
            raise ConfigError(f"An epoch has no batches: {cause}. Give more data, or shorter rows or smaller batches.")

    def blocks(self, cursor: Cursor, pace: Callable[[Iterator[Block]], Iterator[Block]]) -> Iterator[Block]:
        """The rest of the cursor's epoch, planned when `pace` asks. The first block is one step, and comes at once."""
        blocks = pace(self._planned(cursor))
        return read_ahead(blocks, self.plan) if self.plan.sources else blocks  # Streams alone are in memory.

    def _planned(self, cursor: Cursor) -> Iterator[Block]:
        wanted = 1
        while True:
            steps = wanted
            # A block never ends before a skipped step, so the block with the epoch's last batch knows that it is.
            while cursor.step + steps in self.skip:
                steps += 1
            try:
                block = Block(self, cursor, steps, self.skip)
            except Exception:
                if wanted == 1 or not self.plan.stream_tokens:
                    raise
                wanted //= 2  # The steps before a stream's fault are still given.
                continue
            load = self._weigh(block)
            yield block
            if block.final:
                return
            cursor, wanted = block.end, max(int(steps / load), 1)

    def _weigh(self, block: Block) -> float:
        """How a block compares with the largest that is worth planning at once."""
        cells = int(block.placement.first_cells[-1])
        load = max(block.fill.inputs.first_pieces[-1] / _BLOCK_PIECES, cells / _BLOCK_CELLS, 1 / _BLOCK_GROWTH)
        if not self.plan.stream_tokens:
            return load
        buffers = len(block.placement.sources) - len(self.plan.sources)
        return max(load, cells * self.world_size / self.plan.stream_tokens, buffers / _BLOCK_BUFFERS)


class Block:
    """Consecutive steps from `cursor` on, planned together: one rank's batches, or with `all_ranks` every rank's."""

    def __init__(
        self, schedule: Schedule, cursor: Cursor, steps: int, skip: frozenset[int], all_ranks: bool = False
    ) -> None:
        plan, world_size = schedule.plan, schedule.world_size
        self.schedule, self.cursor = schedule, cursor
        self._round_units, self._step_units = plan.round_units(cursor.epoch), schedule.step_units(cursor.epoch)
        self._origin = cursor.units - cursor.into_step
        wanted = self._origin + steps * self._step_units
        # Looking past the block tells whether it ends the epoch, also for a stream.
        beyond = self._step_units if schedule.drop_last else 1
        self.stretch: Stretch = plan.stretch(cursor.epoch, self._origin, wanted + beyond, cursor.mark)
        self.final = self.stretch.stop < wanted + beyond
        self._stop = min(wanted, self.stretch.stop)
        if schedule.drop_last:
            self._stop -= (self._stop - self._origin) % self._step_units
        firsts = np.arange(cursor.units, self._stop, self._round_units)
        if skip:
            firsts = firsts[[step not in skip for step in self._step_at(firsts).tolist()]]
        ranks = np.tile(np.arange(world_size), len(firsts)) if all_ranks else schedule.rank
        self.round_firsts: Ints = np.repeat(firsts, world_size) if all_ranks else firsts
        # The last round is dealt as evenly as it goes.
        share, spare = np.divmod(np.minimum(self._stop - self.round_firsts, self._round_units), world_size)
        self.first_units = self.round_firsts + ranks * share + np.minimum(ranks, spare)
        counts = share + (ranks < spare)
        deal = self.stretch.deal(ranges(self.first_units, counts))
        self.placement = Placement(deal, counts, plan.form, plan.contents, self._round_units // world_size)
        self._step_targets: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.round_firsts)

    @cached_property
    def fill(self) -> Fill:
        """What makes the batches' arrays."""
        return fill_of(self.placement)

    @cached_property
    def end(self) -> Cursor:
        """The position after the block."""
        epoch, step = self.cursor.epoch, self._step_at(max(self._stop, self._origin) - 1) + 1
        if not self.final:
            return Cursor(epoch, self._stop, step, 0, self.stretch.mark(self._stop))
        if self.schedule.plan.stream_tokens is None:
            step = self.schedule.first_step(epoch + 1)
        return Cursor(epoch + 1, 0, step, 0, self.stretch.mark(self.stretch.stop))

    def after(self, index: int) -> Cursor:
        """The position after one batch."""
        if index == len(self) - 1:
            return self.end
        units = int(self.round_firsts[index]) + self._round_units
        into_step = (units - self._origin) % self._step_units
        return Cursor(self.cursor.epoch, units, self._step_at(units), into_step, self.stretch.mark(units - into_step))

    def step(self, index: int) -> int:
        """The step of one batch."""
        return int(self._step_at(self.round_firsts[index]))

    def ends_step(self, index: int) -> bool:
        """Whether a batch is the last of its step."""
        units = int(self.round_firsts[index]) + self._round_units
        return units >= self._stop or (units - self._origin) % self._step_units == 0

    def step_targets(self, step: int) -> int:
        """The predictions that a step scores on all ranks. Every rank can plan them all, so none needs to be asked."""
        if step not in self._step_targets:
            plan, first = self.schedule.plan, self._origin + (step - self.cursor.step) * self._step_units
            rows_a_unit = ceil_div(int(self.placement.rows[0]) * self.schedule.world_size, self._round_units)
            steps = ceil_div(_UNITS_COUNTED_AT_ONCE, self._step_units * rows_a_unit)
            units = np.arange(first, min(first + steps * self._step_units, self._stop))
            deal = self.stretch.deal(units)
            row = deal.spans.row
            unit = row // plan.form.sides if deal.unit_rows is None else interval_at(deal.unit_rows, row)
            totals = sum_by(unit // self._step_units, count_targets(deal, plan.form, plan.contents), steps)
            self._step_targets = dict(enumerate(totals[: ceil_div(len(units), self._step_units)].tolist(), step))
        return self._step_targets[step]

    def _step_at(self, units: Any) -> Any:
        return self.cursor.step + (units - self._origin) // self._step_units
