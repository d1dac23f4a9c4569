"""`Rows`: a layout as a map-style dataset."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.arrays import Array
from tokenloom.errors import ConfigError
from tokenloom.floats import as_floats
from tokenloom.layouts.layout import Layout, PlanLayout
from tokenloom.layouts.plan import Dealing
from tokenloom.loading.fill import Fill
from tokenloom.loading.placement import Placement
from tokenloom.loading.planning import make_plan, require_layout


class Rows:
    """The rows of a layout in stored order, for code that brings its own `DataLoader`.

    A row is a dict of NumPy arrays under a batch's keys, without `use_cache`: pass `use_cache=False` to the model
    yourself for an isolated layout. A preference pair is two rows in one item.
    """

    def __init__(self, layout: Layout) -> None:
        require_layout(layout)
        if isinstance(layout, PlanLayout):
            raise ConfigError(f"The rows of {type(layout).__name__} depend on the batch size. Use a Loader.")
        self._layout, self._plan = layout, make_plan(layout, Dealing(1, 1, 0, shuffle=False))
        if self._plan.stream_tokens:
            raise ConfigError("A Stream can only be read in order. Use a Loader, or prepare the data.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._layout,)

    def __len__(self) -> int:
        return self._plan.size(0)

    def __getitem__(self, index: int) -> dict[str, Array]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Array]]:
        """Several rows at once. PyTorch's `DataLoader` calls this for each batch."""
        plan, count = self._plan, len(self)
        units = np.array([operator.index(index) for index in indices], np.int64)
        if len(wrong := units[(units < -count) | (units >= count)]):
            raise IndexError(f"There is no row {wrong[0]}: the layout has {count:,}, numbered from 0.")
        deal = plan.stretch(0, 0, count, None).deal(units % count)
        fill = Fill(Placement(deal, np.ones_like(units), plan.form, plan.contents, 1))
        return [self._item(fill.arrays(index)) for index in range(len(units))]

    def _item(self, arrays: dict[str, Array]) -> dict[str, Array]:
        plan = self._plan
        # Only vectors have a third axis.
        given = {key: as_floats(each, plan.contents.dtype) if each.ndim == 3 else each for key, each in arrays.items()}
        return given if plan.form.sides > 1 else {key: each[0] for key, each in given.items()}
