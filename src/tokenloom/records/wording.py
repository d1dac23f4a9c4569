"""Reads several fields of each record, and fills them into texts such as "Question: {question}"."""

import math
from collections.abc import Iterable
from string import Formatter
from typing import Any

from tokenloom.errors import ConfigError
from tokenloom.records.lookup import MISSING, as_text, require_name, required, values_of
from tokenloom.records.protocol import BadRecord, Tally
from tokenloom.sources import RecordBatch

Values = dict[str, Any]


class Wording:
    """A field's name, or a text with names in braces. Nothing is evaluated, and values are not searched for braces."""

    def __init__(self, setting: str, text: str) -> None:
        require_name(setting, text)
        try:
            parts = list(Formatter().parse(text)) if "{" in text else [("", text, "", None)]
            if any(name == "" or form or conversion for _, name, form, conversion in parts):
                raise ValueError("braces hold a field's name and nothing else")
        except ValueError as error:
            raise ConfigError(
                f"{setting}={text!r} cannot be read: {error}. Write {{name}} for a field, and {{{{ or }}}} for a brace."
            ) from None
        self._parts, self._bare = [(words, name) for words, name, _, _ in parts], "{" not in text
        self.fields = tuple(dict.fromkeys(name for _, name in self._parts if name))

    def fill(self, values: Values) -> Any:
        """The text with these values, or the list or message that a field named alone holds."""
        if self._bare and isinstance(alone := values[self.fields[0]], list | tuple | dict):
            return alone
        return "".join(words + (_text(name, values[name]) if name else "") for words, name in self._parts)


def field_values(batch: RecordBatch, needed: Iterable[str], optional: Iterable[str], tally: Tally) -> dict[int, Values]:
    """Each row's values by name. A row that lacks a `needed` one is a fault; a missing `optional` one is None."""
    faults = Tally()
    columns = {name: required(batch, name, faults) for name in needed}
    bad = {fault.row: fault for fault in reversed(faults.faults)}
    tally.faults += bad.values()
    for name in set(optional) - columns.keys():
        columns[name] = {row: None if value is MISSING else value for row, value in enumerate(values_of(batch, name))}
    rows = {row: {name: columns[name][row] for name in columns} for row in range(len(batch)) if row not in bad}
    if batch.arrow is None:
        return rows
    return {row: {name: _without_nulls(value) for name, value in values.items()} for row, values in rows.items()}


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _text(name: str, value: Any) -> str:
    if isinstance(value, float) and math.isnan(value):  # This is how pandas spells a missing value.
        raise BadRecord("null_field", f"The field {name!r} is NaN. Give it a value.")
    return str(value) if type(value) in (int, float) else as_text(name, value)
