"""What the trainers' adapters ask of a loader. A trainer, not the loader, knows the ranks and how it accumulates."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tokenloom.arrays import ceil_div
from tokenloom.errors import ConfigError, StateMismatch
from tokenloom.layouts.layout import Layout
from tokenloom.loading.batch import Batch
from tokenloom.loading.loader import Loader
from tokenloom.loading.partition import WHOLE_JOB
from tokenloom.loading.settings import Settings


def is_data(value: object) -> bool:
    """Whether an adapter can load it."""
    return isinstance(value, Layout | Loader)


def for_training(loader: Loader, rank: int, world_size: int, accumulate: int, name: str) -> Loader:
    """A copy at the same position, for a trainer whose setting `name` puts `accumulate` batches in a step.

    A loader that sets the length of its steps itself keeps it, and the trainer must then follow `batches_per_step`.
    """
    given = loader._settings
    settings = replace(given, rank=rank, world_size=world_size)
    if given.global_batch_size == (given.batch_size or 0) * given.world_size * (given.accumulate or 1):
        # The batch size was only the share of the ranks that were known then.
        settings = replace(settings, batch_size=None)
    if accumulate > 1 and not given.accumulate and not (settings.global_batch_size and settings.batch_size):
        settings = replace(settings, accumulate=accumulate)
    copy = _copy(loader, settings)
    if accumulate not in (1, batches_per_step(copy)):
        raise ConfigError(
            f"{name}={accumulate}, but the loader's steps are {batches_per_step(copy)} batches long on {world_size} "
            f"ranks. Leave {name} out, and the trainer follows the loader."
        )
    if loader._position()[:2] != (0, 0):
        copy.load_state_dict(loader.state_dict())
    return copy


def for_evaluation(loader: Loader, rank: int, world_size: int) -> Loader:
    """A copy that gives every row, unshuffled."""
    settings = replace(loader._settings, rank=rank, world_size=world_size, global_batch_size=None, accumulate=None)
    return _copy(loader, replace(settings, shuffle=False, drop_last=False, skip=(), min_batch_size=1))


def unshuffled(loader: Loader) -> Loader:
    """A copy whose epochs all begin with the same rows."""
    return _copy(loader, replace(loader._settings, shuffle=False))


def batches_per_step(loader: Loader) -> int:
    """The batches of one rank in a full step."""
    return loader._schedule.rounds_per_step


def reads_stream(loader: Loader) -> bool:
    """Whether its epochs have no known length."""
    return bool(loader._schedule.plan.stream_tokens)


def batches_left(loader: Loader) -> int:
    """The batches from the loader's position to the end of its epoch."""
    schedule, cursor = loader._schedule, loader._position()
    origin, rounds = cursor.units - cursor.into_step, schedule.rounds_per_step
    units, round_units = schedule.plan.size(cursor.epoch) - origin, schedule.plan.round_units(cursor.epoch)
    total = units // (round_units * rounds) * rounds if schedule.drop_last else int(ceil_div(units, round_units))
    done = cursor.into_step // round_units
    skipped = ((step - cursor.step) * rounds for step in schedule.skip if step >= cursor.step)
    return max(total - done - sum(max(min(first + rounds, total) - max(first, done), 0) for first in skipped), 0)


def batches_in(loader: Loader, epoch: int) -> int:
    """The batches of a whole epoch."""
    return loader._schedule.batches(epoch)


def begin_step(loader: Loader) -> None:
    """Count the next batch as the first of a step, since the trainer ended the last one early."""
    loader._move_to(loader._position()._replace(into_step=0))


def state_of_all_ranks(loader: Loader, state: dict[str, Any]) -> dict[str, Any]:
    """What rank 0 must save for `state`. Under `partition=True` the ranks' states differ, and all must call this."""
    ranks = getattr(loader._schedule.plan, "ranks", None)
    return state if ranks is None or "ranks" in state else {"ranks": ranks.gather(state)}


def load_own_state(loader: Loader, state: Any) -> None:
    """Load a state, or this rank's part of one from `state_of_all_ranks`."""
    if isinstance(state, dict) and "ranks" in state:
        if len(state["ranks"]) != loader._settings.world_size:
            raise StateMismatch(
                f"The checkpoint is of a stream partitioned among {len(state['ranks'])} ranks, and there are now "
                f"{loader._settings.world_size}. Resume on as many."
            )
        state = state["ranks"][loader._settings.rank]
    loader.load_state_dict(state)


def undo_averaging(loader: Loader, batches: int) -> None:
    """Make `loss_divisor` right for a trainer that divides each loss by the number of batches in a step."""

    def rescale(batch: Batch) -> Batch:
        vars(batch)["loss_divisor"] = batch.loss_divisor / batches
        return batch

    loader._output = loader._output.with_transforms([rescale, *loader._output.transforms])


def _copy(loader: Loader, settings: Settings) -> Loader:
    copy, ranks = Loader.__new__(type(loader)), getattr(loader._schedule.plan, "ranks", None)
    same_ranks = ranks is not None and (ranks.rank, ranks.world_size) == (settings.rank, settings.world_size)
    copy._open(settings.checked(), loader._output, ranks.group if ranks and same_ranks else WHOLE_JOB)
    return copy
