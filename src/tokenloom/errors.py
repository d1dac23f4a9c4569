"""The faults that tokenloom reports. A message gives the value, the cause and the remedy."""

from typing import Any


class TokenloomError(Exception):
    """A fault in the user's data or settings."""


class ConfigError(TokenloomError, ValueError):
    """A setting that cannot work."""


class InputError(TokenloomError):
    """Input that cannot be read. `file` and `line` (from 1) say where, when they are known."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        place = ":".join(str(part) for part in (file, line) if part is not None)
        super().__init__(f"{place}: {message}" if place else message)
        self.message, self.file, self.line = message, file, line

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.file, self.line)


class CorruptCorpus(TokenloomError):
    """A stored corpus that is unfinished, cut, changed or inconsistent."""


class StateMismatch(TokenloomError):
    """A loader state that belongs to other data or settings."""


class TokenloomWarning(UserWarning):
    """Something that works, but that the user should know of: dropped tokens, a slower path, an empty split."""
