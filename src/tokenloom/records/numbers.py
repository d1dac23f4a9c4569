"""Reads whole numbers and times as JSON, Parquet and spreadsheets spell them."""

import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import orjson

from tokenloom.records.lookup import wrong_type
from tokenloom.records.protocol import BadRecord

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|nan|inf|infinity)", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_BELOW_MICROSECONDS = re.compile(r":\d\d[.,]\d{6}(\d+)", re.ASCII)
_FLAGS = {"true": 1, "false": 0}
_EPOCH = datetime(1970, 1, 1)


def as_list(value: Any) -> list[Any] | None:
    """The items of a list, also of one that a CSV cell spells as JSON. None for anything else."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = orjson.loads(value)
        except ValueError:
            return None
    return value.tolist() if isinstance(value, np.ndarray) else list(value) if isinstance(value, list | tuple) else None


def whole_number(name: str, value: Any) -> int:
    """`value` as an integer. Booleans are 0 and 1."""
    if isinstance(value, Integral | np.bool_):
        return int(value)
    if isinstance(value, str):
        if value.strip().lower() in _FLAGS:
            return _FLAGS[value.strip().lower()]
        if _THOUSANDS.fullmatch(value.strip()):
            raise BadRecord(
                "ambiguous_number", f"The field {name!r} holds {value!r}, which may be in thousands. Mend it."
            )
    number = _decimal(name, value)
    if number is None:
        raise wrong_type(name, value, "a whole number")
    if number != number.to_integral_value():
        raise BadRecord(
            "not_whole", f"The field {name!r} holds {value!r}, not a whole number. Round it in a transform."
        )
    return int(number)


def seconds_between(names: tuple[str, str], values: tuple[Any, Any]) -> Decimal:
    """The time from the first value to the second. Decimals keep a half exactly a half."""
    (start, start_zoned), (end, end_zoned) = map(_moment, names, values)
    if start_zoned != end_zoned:
        raise BadRecord(
            "ambiguous_time",
            f"The field {names[start_zoned]!r} has no time zone, and {names[end_zoned]!r} has one. Give both a zone.",
        )
    return end - start


def _moment(name: str, value: Any) -> tuple[Decimal, bool]:
    """Seconds since 1970, and whether the time zone is known."""
    if not isinstance(value, bool) and (seconds := _decimal(name, value)) is not None:
        return seconds, True
    text = str(value).strip().upper() if isinstance(value, str | date | np.datetime64) else ""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise wrong_type(name, value, "seconds or an ISO 8601 time such as 2024-03-01T12:00:00Z") from None
    zoned = moment.tzinfo is not None
    microseconds = Decimal((moment - _EPOCH.replace(tzinfo=UTC if zoned else None)) // timedelta(microseconds=1))
    if finer := _BELOW_MICROSECONDS.search(text):  # A datetime drops these digits.
        microseconds += Decimal(f"0.{finer[1]}")
    return microseconds / 10**6, zoned


def _decimal(name: str, value: Any) -> Decimal | None:
    if not isinstance(value, str | Real | Decimal) or not _NUMBER.fullmatch(text := str(value).strip()):
        return None
    if not (number := Decimal(text)).is_finite():
        raise BadRecord("not_finite", f"The field {name!r} holds {value!r}. Give a finite number.")
    return number
