"""`partition=True`: each rank reads streams of its own, and the ranks agree on where an epoch ends and what it scores.

They do so once for each block of steps, and this is the only collective in the library.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenloom.arrays import Ints, ceil_div, offsets_of
from tokenloom.corpus.corpus import Corpus
from tokenloom.errors import ConfigError, InputError, StateMismatch
from tokenloom.layouts.layout import Layout, RowLayout
from tokenloom.layouts.mix import Mix
from tokenloom.layouts.plan import MAIN, Deal, Plan, Stretch
from tokenloom.loading.ranks import find_rank
from tokenloom.loading.schedule import Block, Schedule
from tokenloom.loading.settings import Settings

WHOLE_JOB = "whole job"
"""In place of a group: every process iterates, as under a trainer, and those that hold one model share a rank."""


def open_schedule(settings: Settings, group: Any) -> Schedule:
    """This rank's steps: its slice of every rank's rows, or the rows of its own partition."""
    rank, world_size = settings.rank, settings.world_size
    if world_size == 1 or (layout := _own_layout(settings.layout, rank, world_size)) is None:
        return settings.schedule()
    step_rows = settings.global_batch_size and settings.global_batch_size // world_size
    alone = replace(settings, layout=layout, rank=0, world_size=1, global_batch_size=step_rows).schedule()
    plan = _Partition(alone, _Ranks(rank, world_size, group))
    return _PartitionSchedule(plan, rank, world_size, alone.rounds_per_step, alone.drop_last, alone.skip)


def _own_layout(layout: Layout, rank: int, world_size: int) -> Layout | None:
    """The layout over one rank's pieces, or None if it is not partitioned."""
    sources = layout.sources if isinstance(layout, Mix) else {MAIN: layout}
    own: dict[str, RowLayout] = {
        name: replace(source, corpus=source.corpus._share_of(rank, world_size))
        for name, source in sources.items()
        if isinstance(source, RowLayout) and not isinstance(source.corpus, Corpus) and source.corpus._partition
    }
    if own and (others := [name for name in sources if name not in own]):
        raise ConfigError(
            f"The source {next(iter(own))!r} is partitioned and {others[0]!r} is not, so every rank would repeat its "
            "rows. Make every source a Stream with partition=True, or none."
        )
    return replace(layout, sources=own) if own and isinstance(layout, Mix) else own.get(MAIN)


class _Ranks:
    """The process group."""

    def __init__(self, rank: int, world_size: int, group: Any) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
        if not ready or (group is not WHOLE_JOB and find_rank(None, None, group) != (rank, world_size)):
            raise ConfigError(
                f"partition=True needs a process group in which this is rank {rank} of {world_size}, since no rank "
                "knows when the others end or how much they score. Call init_process_group first, and give group= if "
                "it is not the default one. Or leave partition out, which needs no group."
            )
        self.rank, self.world_size, self._distributed = rank, world_size, distributed
        self.group = group.get_group() if hasattr(group, "get_group") else group

    def gather(self, value: Any) -> list[Any]:
        """One value for each rank."""
        group = None if self.group is WHOLE_JOB else self.group
        reports: list[Any] = [None] * self._distributed.get_world_size(group)
        self._distributed.all_gather_object(reports, (self.rank, value), group)
        # Of the processes that share a rank, one that has failed, and so reports a message, speaks for all.
        values = dict(sorted(reports, key=lambda report: isinstance(report[1], str)))
        return [values[rank] for rank in range(self.world_size)]


class _Partition(Plan):
    """Units are numbered as if every rank filled every round. Those of other ranks, or past its end, hold no rows."""

    def __init__(self, alone: Schedule, ranks: _Ranks) -> None:
        self._own, self.ranks = alone.plan, ranks
        self.form, self.contents, self.sources = self._own.form, self._own.contents, self._own.sources
        self.stream_tokens = (self._own.stream_tokens or 1) * ranks.world_size
        self._batch = self._own.round_units(0)
        self._kept_together = alone.step_units(0) if alone.drop_last else 1

    def round_units(self, epoch: int) -> int:
        return self._batch * self.ranks.world_size

    def size(self, epoch: int) -> int:
        return self._own.size(epoch) * self.ranks.world_size

    def settings(self) -> dict[str, Any]:
        return {**self._own.settings(), "rank": self.ranks.rank, "world_size": self.ranks.world_size}

    def consumed(self, epoch: int, units: int, mark: Any) -> dict[str, int]:
        own = units // self.ranks.world_size
        return self._own.consumed(epoch, self._own.stretch(epoch, own, own, mark).stop if own else 0, mark)

    def rest(self) -> None:
        self._own.rest()

    def stretch(self, epoch: int, start: int, stop: int, mark: Any) -> Stretch:
        rank, world_size, batch = self.ranks.rank, self.ranks.world_size, self._batch
        first = start // world_size
        try:
            own = self._own.stretch(epoch, first, ceil_div(stop, world_size), mark)
        except Exception as error:
            if start < stop:
                self.ranks.gather(f"{type(error).__name__}: {error}")
            raise
        count = max(own.stop - first, 0) // self._kept_together * self._kept_together
        # An empty stretch only checks a state, which a rank may do by itself.
        most = self._most(epoch, start, stop, count) if start < stop else 0

        def deal(units: Ints) -> Deal:
            batches, place = np.divmod(units - start, batch)
            numbers = batches // world_size * batch + place
            mine = (batches % world_size == rank) & (numbers < count)
            spans, sources, unit_rows = own.deal(first + numbers[mine])
            rows = np.zeros(len(units), np.int64)
            rows[mine] = self.form.sides if unit_rows is None else np.diff(unit_rows)
            return Deal(spans, sources, offsets_of(rows))

        end = min(stop, start + ceil_div(most, batch) * batch * world_size)
        return Stretch(end, deal, lambda unit: own.mark(min(unit // world_size, own.stop)))

    def _most(self, epoch: int, start: int, stop: int, count: int) -> int:
        """The most units that any rank has. If one has failed, all fail, so that none is left waiting."""
        reports = self.ranks.gather((epoch, start, stop, count))
        for rank, report in enumerate(reports):
            if isinstance(report, str):
                raise InputError(f"Rank {rank} cannot read its part of the stream. {report}")
        if len({report[:3] for report in reports}) > 1:
            raise StateMismatch(
                f"The ranks are at different places: {[report[:2] for report in reports]!s:.200} as (epoch, row). "
                "With partition=True, every rank must load its own state from the same step, and iterate alike."
            )
        return int(max(report[3] for report in reports))


@dataclass
class _PartitionSchedule(Schedule):
    def _weigh(self, block: Block) -> float:
        assert isinstance(self.plan, _Partition)
        steps = sorted(set(map(block.step, range(len(block)))))
        reports = self.plan.ranks.gather((super()._weigh(block), [block.step_targets(step) for step in steps]))
        loads, targets = zip(*reports, strict=True)
        block._step_targets = dict(zip(steps, map(sum, zip(*targets, strict=True)), strict=True))
        return float(max(loads))
