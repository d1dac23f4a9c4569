"""Turns filled arrays into the batch that the user asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.checks import require_choice, require_flags
from tokenloom.errors import ConfigError
from tokenloom.loading.batch import Batch
from tokenloom.loading.device import ToDevice
from tokenloom.loading.fill import Fill
from tokenloom.loading.origin import Origin
from tokenloom.loading.placement import Placement
from tokenloom.loading.schedule import Block

Transform = Callable[[Batch], Any]


class Output:
    """The kind of tensors, their device and orientation, and the user's transforms."""

    def __init__(
        self, tensors: str, device: Any, batch_first: bool, transform: Transform | Sequence[Transform] | None
    ) -> None:
        require_flags(batch_first=batch_first)
        self.batch_first = batch_first
        self._transforms = list(transform) if isinstance(transform, Sequence) else [transform] if transform else []
        if not all(map(callable, self._transforms)):
            raise ConfigError(
                f"transform={transform!r} cannot be called. Give a function of a batch, or a list of them."
            )
        self._convert: Callable[[Array], Any] = np.asarray
        if require_choice("tensors", tensors, ("torch", "numpy")) == "torch":
            try:
                import torch
            except ModuleNotFoundError:
                raise ConfigError('PyTorch is not installed. Install it, or load with tensors="numpy".') from None
            self._convert = torch.from_numpy
            if device is not None:
                self._transforms.insert(0, ToDevice(device))
        elif device is not None:
            raise ConfigError(f'NumPy arrays cannot go to device={device!r}. Load with tensors="torch".')

    def after(self, first: Transform) -> Output:
        """The same output, with one more transform in front of the user's."""
        output = copy(self)
        output._transforms = [first, *self._transforms]
        return output

    def batch(self, placement: Placement, fill: Fill, index: int, block: Block | None) -> Batch:
        """Batch `index` of a placement."""
        batch, convert = Batch(), self._convert
        for key, array in fill.arrays(index).items():
            batch[key] = convert(array if self.batch_first else np.ascontiguousarray(array.swapaxes(0, 1)))
        if "input_ids" not in batch:
            if placement.contents.dtype == "bfloat16":
                batch.update({key: _from_bfloat16_bits(batch[key]) for key in ("vectors", "targets") if key in batch})
        elif placement.form.isolate:
            batch["use_cache"] = False
        batch._origin = Origin(placement, index, block, convert)
        for transform in self._transforms:
            result = transform(batch)
            if result is None:
                raise ConfigError(f"The transform {transform!r} returned None. Return the batch.")
            batch = batch._with(result) if isinstance(result, Mapping) and result is not batch else result
        return batch


def _from_bfloat16_bits(bits: Any) -> Any:
    if isinstance(bits, np.ndarray):
        # NumPy has no bfloat16, which is the upper half of a float32.
        return (bits.astype(np.uint32) << 16).view(np.float32)
    import torch

    return bits.view(torch.bfloat16)
