"""Learns how a template opens and closes the assistant's turns, and finds those places in an outline."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tokenloom.errors import ConfigError
from tokenloom.records.chats.dialect import (
    ANSWER,
    ANSWER_AGAIN,
    ARGUMENT,
    ASK,
    ASK_AGAIN,
    CHAT,
    RESULT,
    TOOL_CHAT,
    Dialect,
)
from tokenloom.records.chats.messages import Message
from tokenloom.records.protocol import BadRecord

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]"
"""What looks like a template's own word, whether or not it is one token."""

THINK = ("<think>", "</think>")

Span = tuple[int, int]
_MOVABLE = ("system", "developer")
"""Templates put these messages where they like: at the top, or into the last question."""


class _Opening(NamedTuple):
    """What a generation prompt puts after the last message."""

    header: str
    """The part that every turn begins with."""
    prefill: str
    """The rest, such as `<think>`, which is unscored as far as a turn has it."""

    @staticmethod
    def of(header: str, prefill: str) -> "_Opening":
        """Whatever opens or closes reasoning is prefill, since a turn with reasoning has it in another place."""
        cut = min((header.index(tag) for tag in THINK if tag in header), default=len(header))
        return _Opening(header[:cut], header[cut:] + prefill)


class Turns:
    """A turn runs from where the generation prompt would end to the end of its stop."""

    def __init__(self, dialect: Dialect, tokens: Iterable[str], eos: str | None) -> None:
        self._dialect, self._eos = dialect, eos
        whole, prompted = dialect.probe(CHAT), dialect.probe(CHAT[:1], prompt=True)
        samples = whole + prompted + dialect.probe(TOOL_CHAT, tools=True) + dialect.probe(TOOL_CHAT[:2], tools=True)
        used = sorted((token for token in tokens if token.strip() and token in samples), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, used), TAG]))
        self._word = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

        gaps = [_between(whole, ASK, ANSWER), _between(whole, ASK_AGAIN, ANSWER_AGAIN)]
        prompt, plain = _between(prompted, ASK), _between(dialect.probe(CHAT[:1]), ASK)
        self._prompts = prompt != plain
        self._after_user = self._opening(prompt, gaps)
        self._after_tool = self._opening_after_tool()
        # After any other message, only what the generation prompt itself adds can be relied on.
        closing = self._common(plain, prompt) if self._prompts else self._first_tag(gaps[0])
        header = self._common(*gaps, prompt if self._prompts else gaps[0]).removeprefix(closing)
        self._bare = _Opening(_Opening.of(header.lstrip(), "").header, self._after_user.prefill)
        # DeepSeek V4 prompts with `<think>`, and shows earlier turns as if they had been prompted with `</think>`.
        self._may_skip_thinking = self._after_user.prefill == THINK[0]

        last = _between(whole, ANSWER_AGAIN)
        self._stops = self._answer_stops(last, _between(whole, ANSWER, ASK_AGAIN))
        call = _between(dialect.probe(TOOL_CHAT[:2], tools=True), ARGUMENT).rstrip()
        own = [] if call.endswith(last.strip()) else self._tag.findall(call)[-1:]
        self._call_stops = own or self._stops
        marks = [self._after_user.header, self._after_tool.header if self._after_tool else "", *self._stops, *own]
        self.marks = {tag for mark in marks for tag in self._tag.findall(mark) or [mark.strip()] if tag}
        """The words by which turns are found. A user's text must be kept from passing for them."""
        self.prefilled = {*THINK, *self._tag.findall(self._after_user.prefill)} - self.marks
        """The words with which an answer may repeat the generation prompt, or set its reasoning apart."""

    def find(self, text: str, messages: Sequence[Message], extents: Sequence[Span | None]) -> dict[int, Span]:
        """The turn of each assistant's message. `extents` says where in `text` each message's words lie."""
        roles = [message["role"] for message in messages]
        fixed = [None if role in _MOVABLE else extent for role, extent in zip(roles, extents, strict=True)]
        # Where the words of each message, or of any later one, begin.
        limits = list(accumulate([len(text), *(e[0] if e else len(text) for e in reversed(fixed))], min))[::-1]
        turns, position = {}, 0
        for place, extent in enumerate(fixed):
            if roles[place] == "assistant":
                calls = "tool_calls" in messages[place]
                before = extents[place - 1] if place else None
                low, high = max(position, before[1] if before else 0), limits[place]
                start = self._start(text, low, high, roles[place - 1] if before else None, calls)
                if start is None:
                    raise _not_found(place)
                low, high = extent[1] if extent else start, limits[place + 1]
                end = (calls and self._call_end(text, low, high)) or _end(text, self._stops, low, high)
                if not end or any(other and start < other[1] and other[0] < end for other in _near(extents, place)):
                    raise _not_found(place)
                turns[place], position = (start, end), end
            elif extent:
                position = max(position, extent[1])
        if roles[-1] == "assistant" and text[position:].strip() == self._eos:
            turns[len(roles) - 1] = turns[len(roles) - 1][0], len(text.rstrip())
        return turns

    def _start(self, text: str, low: int, high: int, after: str | None, calls: bool) -> int | None:
        """Where a turn starts. `after` is the role of the message before it, if that one's words end at `low`."""
        if low > high:
            return None
        opening = self._after_tool if after == "tool" and self._after_tool else self._after_user
        for header, prefill in (opening, self._bare) if after in ("user", "tool") else (self._bare, opening):
            core = header.rstrip()
            if header and (found := text.find(core or header, low, high)) >= 0:
                found += len(core)
                if self._may_skip_thinking and text.startswith(THINK[1], found):
                    return found + len(THINK[1])
                return self._past(text, found, high, header[len(core) :] + prefill)
        # DeepSeek gives no header after a tool's result, nor to any call but a chat's first.
        if calls and after and self._after_tool and not self._after_tool.header.endswith(self._bare.header):
            return self._past(text, low, high, opening.header)
        return None

    def _call_end(self, text: str, low: int, high: int) -> int | None:
        if not self._dialect.needs_null:
            return _end(text, self._call_stops, low, high)
        # These templates end a chat's first call with the call's own tag, and each later one as they end an answer.
        stops = self._call_stops + self._stops
        return max((place + len(stop) for stop in stops if (place := text.rfind(stop, low, high)) >= 0), default=None)

    def _past(self, text: str, position: int, high: int, supplied: str) -> int:
        """The place after as much of `supplied` as stands at `position`."""
        if text.startswith(supplied, position, high):
            return position + len(supplied)
        return position + len(self._common(supplied, text[position : min(high, position + len(supplied) + 64)]))

    def _opening(self, prompt: str, gaps: list[str]) -> _Opening:
        if not self._prompts:
            prompt = self._common(*gaps)
        header = self._common(prompt, *gaps)
        prefill, rest = prompt[len(header) :], gaps[0][len(header) :].strip()
        if not header or (rest and rest in prefill):
            raise ConfigError(
                f"The chat template's generation prompt, {prompt!r:.120}, does not begin as the assistant's turns do, "
                f"{gaps[0]!r:.120}, so what to score is unknown. Give another template=."
            )
        return _Opening.of(header, prefill)

    def _opening_after_tool(self) -> _Opening | None:
        whole = self._dialect.probe(TOOL_CHAT, tools=True)
        gap = _between(whole, RESULT, ANSWER_AGAIN)
        prompt = _between(self._dialect.probe(TOOL_CHAT[:3], prompt=True, tools=True), RESULT)
        header = self._common(gap, prompt if self._prompts else gap)
        if not header:
            return None
        # The call's id may stand before the first tag.
        tag = self._tag.search(header)
        return _Opening.of(header[tag.start() if tag else 0 :], prompt[len(header) :] if self._prompts else "")

    def _answer_stops(self, last: str, middle: str) -> list[str]:
        common = self._common(last, middle)
        if common and not last[len(common) :].strip():
            return [common.strip() or common]
        if common.strip():
            # What follows differs, and is no part of the turn: an end token, or a header that is always added.
            return [self._first_tag(common).strip() or common.strip()]
        stops = [self._tag.match(text.lstrip()) for text in (last, middle)]
        if stops[0] and stops[1]:
            return [stops[0][0], stops[1][0]]
        raise ConfigError(
            "The chat template does not close each of the assistant's turns, so a model would not learn to stop. "
            "Give a template= that ends every answer with the token at which generation stops."
        )

    def _first_tag(self, text: str) -> str:
        """`text` up to the end of its first tag."""
        return text[: tag.end()] if (tag := self._tag.search(text)) else ""

    def _common(self, *texts: str) -> str:
        """The start that the texts share, in whole words and tags: `<think>` and `</think>` share nothing."""
        shared = []
        for words in zip(*map(self._word.findall, texts), strict=False):
            if len(set(words)) > 1:
                break
            shared.append(words[0])
        return "".join(shared)


def _not_found(place: int) -> BadRecord:
    return BadRecord(
        "turn_not_found",
        f"The chat template does not set messages[{place}] apart as a turn of the assistant, so what to score is "
        "unknown. Check the order of the roles, or give another template=.",
    )


def _between(text: str, first: str, second: str | None = None) -> str:
    rest = text.partition(first)[2]
    return rest if second is None else rest.partition(second)[0]


def _end(text: str, stops: list[str], low: int, high: int) -> int | None:
    found = [(place, len(stop)) for stop in stops if (place := text.find(stop, low, high)) >= 0]
    return sum(min(found)) if found else None


def _near(extents: Sequence[Span | None], place: int) -> list[Span | None]:
    """The messages that are exempt from the order of the others, and could have been moved into this one's turn."""
    return [extents[other] for other in {0, place + 1} - {place} if other < len(extents)]
