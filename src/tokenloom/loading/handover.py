"""What the trainers' adapters ask of a loader. A trainer, not the loader, knows the ranks and how it accumulates."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tokenloom.arrays import ceil_div
from tokenloom.errors import ConfigError
from tokenloom.layouts.layout import Layout
from tokenloom.loading.batch import Batch
from tokenloom.loading.loader import Loader


def is_data(value: object) -> bool:
    """Whether an adapter can load it."""
    return isinstance(value, Layout | Loader)


def for_training(loader: Loader, rank: int, world_size: int, accumulate: int, name: str) -> Loader:
    """A copy at the same position, for a trainer whose setting `name` puts `accumulate` batches in a step.

    A loader that sets the length of its steps itself keeps it, and the trainer must then follow `batches_per_step`.
    """
    settings = replace(loader._settings, rank=rank, world_size=world_size)
    step_rows = settings.global_batch_size
    if step_rows and step_rows == (settings.batch_size or 0) * loader._settings.world_size:
        # The batch size was only the share of the ranks known then.
        settings = replace(settings, batch_size=max(step_rows // (world_size * accumulate), 1))
    copy = _copy(loader, settings)
    if not step_rows and batches_per_step(copy) == 1:
        copy._schedule.rounds_per_step = accumulate
    elif accumulate not in (1, batches_per_step(copy)):
        raise ConfigError(
            f"{name}={accumulate}, but the loader's steps are {batches_per_step(copy)} batches long on {world_size} "
            f"ranks. Leave {name} out, and the trainer follows the loader."
        )
    if loader._position()[:2] != (0, 0):
        copy.load_state_dict(loader.state_dict())
    return copy


def for_evaluation(loader: Loader, rank: int, world_size: int) -> Loader:
    """A copy that gives every row, unshuffled."""
    given = loader._settings
    settings = replace(given, rank=rank, world_size=world_size, shuffle=False, drop_last=False, skip=())
    return _copy(loader, replace(settings, global_batch_size=None))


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


def undo_averaging(loader: Loader, batches: int) -> None:
    """Make `loss_divisor` right for a trainer that divides each loss by the number of batches in a step."""

    def rescale(batch: Batch) -> Batch:
        vars(batch)["loss_divisor"] = batch.loss_divisor / batches
        return batch

    loader._output = loader._output.after(rescale)


def _copy(loader: Loader, settings: Any) -> Loader:
    copy = Loader.__new__(type(loader))
    copy._open(settings.checked(), loader._output)
    return copy
