"""Checks of settings, so that every class refuses a bad value in the same words."""

from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from tokenloom.errors import ConfigError


def require_int(name: str, value: object, least: int = 1, most: int = 2**62) -> int:
    """Return `value` as an int from `least` to `most`. Booleans and floats are refused."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ConfigError(f"{name}={value!r} is not a whole number; give an integer of at least {least}.")
    if int(value) < least:
        raise ConfigError(f"{name}={value} is too small; give an integer of at least {least}.")
    if int(value) > most:
        raise ConfigError(f"{name}={value} is too large; give an integer of at most {most:,}.")
    return int(value)


def require_fraction(name: str, value: object) -> float:
    """Return `value` as a float from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ConfigError(f"{name}={value!r} is not a fraction; give a number from 0 to 1.")
    return float(value)


def require_flags(**flags: object) -> None:
    """Refuse anything but booleans, since a string such as "false" would count as true."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise ConfigError(f"{name}={value!r} is not a boolean; give True or False.")


def require_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`; the error lists them and suggests the nearest."""
    if isinstance(value, str) and value in choices:
        return value
    nearest = get_close_matches(str(value), list(choices), n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ConfigError(f"{name}={value!r} is unknown; choose from {', '.join(map(repr, choices))}.{hint}")


def chosen_settings(instance: Any) -> dict[str, Any]:
    """A dataclass's fields that are not at their defaults. States hold these, so that a new field spoils none."""
    chosen = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        value = value.item() if isinstance(value, Real) and hasattr(value, "item") else value
        if type(value) is not type(field.default) or value != field.default:
            chosen[field.name] = value
    return chosen
