"""A chat with stand-ins for what people wrote. Rendered, it holds the template's own text and nothing like it."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from tokenloom.records.chats.messages import MAX_DEPTH, REASONING, Message
from tokenloom.records.chats.turns import Span, Turns
from tokenloom.records.protocol import BadRecord

STAND_IN = "QZXJ"
_STAND_IN = re.compile(rf"{STAND_IN}(\d+)J")
_NO_MESSAGE = -1


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose one group is the longest of `texts` that stands at a place."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=lambda t: (-len(t), t)))) or '(?!)'})")


class Style(NamedTuple):
    """What stays in an outline, because the template's output may depend on it. White space at an edge always does."""

    answers: re.Pattern[str]
    """What stays in the assistant's messages, such as `</think>`."""
    others: re.Pattern[str]
    blanks: bool
    """Whether a blank message gets a stand-in all the same, by which it can be found."""


class Draft:
    """The messages and tools with stand-ins, and the text that each stands for."""

    def __init__(self, messages: list[Message], tools: Any, style: Style, hazards: re.Pattern[str]) -> None:
        self._style, self._hazards = style, hazards
        self.texts: list[str] = []
        self.owners: list[tuple[int, str]] = []
        """The message of each stand-in, and what to call it if the template leaves it out."""
        self.messages = [self._message(place, message) for place, message in enumerate(messages)]
        self.tools = tools and self._guarded(tools, 0)

    def _message(self, place: int, message: Message) -> Message:
        role, content = message["role"], message["content"]
        kept = self._style.answers if role == "assistant" else self._style.others
        owner = place, f"{role}_content"
        result: Message = {"role": role}
        for key, value in message.items() if len(message) > 2 else ():
            if key == REASONING[0]:
                result[key] = self._words(value, kept, (place, "reasoning"))
            elif key not in ("role", "content"):
                result[key] = self._guarded(value, 0)
        if isinstance(content, list):
            result["content"] = [part | {"text": self._words(part["text"], kept, owner)} for part in content]
            return result
        count = len(self.texts)
        result["content"] = self._words(content, kept, owner)
        if count == len(self.texts) and self._style.blanks and "tool_calls" not in message:
            words = content.rstrip()
            result["content"] = words + self._stand_in(content[len(words) :], (place, ""))
        return result

    def _words(self, text: str, kept: re.Pattern[str], owner: tuple[int, str]) -> str:
        runs = kept.split(text)
        for index in range(0, len(runs), 2):
            run = runs[index]
            if core := run.strip():
                thinking = index + 1 < len(runs) and runs[index + 1] == "</think>"
                stand_in = self._stand_in(core, (owner[0], "reasoning") if thinking else owner)
                runs[index] = run.replace(core, stand_in, 1)
        return "".join(runs)

    def _guarded(self, value: Any, depth: int) -> Any:
        """Templates read names, types and keys, so here only what could pass for their own text is replaced."""
        if isinstance(value, str):
            return self._hazards.sub(self._hide, value)
        if depth > MAX_DEPTH:
            raise BadRecord("too_deep", f"The chat has a value nested over {MAX_DEPTH} levels deep. Flatten it.")
        if isinstance(value, dict):
            return {self._guarded(key, depth): self._guarded(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        # A template could call the methods of any other object.
        raise BadRecord("wrong_type", f"The chat holds a {type(value).__name__}, which is not JSON. Convert it.")

    def _hide(self, match: re.Match[str]) -> str:
        return self._stand_in(match[0], (_NO_MESSAGE, ""))

    def _stand_in(self, text: str, owner: tuple[int, str]) -> str:
        self.texts.append(text)
        self.owners.append(owner)
        return f"{STAND_IN}{len(self.texts) - 1}J"


class Outline:
    """A rendered draft: the template's pieces between the stand-ins, and the turns. Chats of one shape share it."""

    def __init__(self, text: str, draft: Draft, turns: Turns, special: re.Pattern[str]) -> None:
        runs = _STAND_IN.split(text)
        self._pieces, self._numbers = runs[::2], list(map(int, runs[1::2]))
        self.special_tokens = sum(len(special.findall(piece)) for piece in self._pieces)
        """How many the template wrote."""
        if max(self._numbers, default=-1) >= len(draft.texts):
            raise BadRecord("turn_not_found", f"The chat template or its arguments spell {STAND_IN}. Remove that.")
        edges = [0, *accumulate(len(run) + index % 2 * (len(STAND_IN) + 1) for index, run in enumerate(runs))]
        extents = _extents(text, draft, zip(self._numbers, edges[1::2], edges[2::2], strict=False))
        starts = edges[::2]

        def relative(position: int) -> Span:
            piece = bisect_right(starts, position) - 1
            return piece, position - starts[piece]

        spans = turns.find(text, draft.messages, extents)
        self._turns = {place: (*relative(start), *relative(stop)) for place, (start, stop) in spans.items()}
        shown = set(self._numbers)
        lost = {owner for number, owner in enumerate(draft.owners) if number not in shown and owner[1]}
        self.left_out = [kind for _, kind in sorted(lost)]
        """The kind of each content that is missing from the text."""
        for place, (start, stop) in spans.items():
            names = Counter(call["function"]["name"] for call in draft.messages[place].get("tool_calls", ()))
            for name, count in names.items():
                self.left_out += ["tool_call"] * (count - text.count(name, start, stop))

    def fit(self, text: str, texts: list[str]) -> list[int] | None:
        """Where each piece starts in `text`, if that is this outline with `texts` in place of the stand-ins."""
        if not text.startswith(self._pieces[0]):
            return None
        starts, position = [0], len(self._pieces[0])
        for number, piece in zip(self._numbers, self._pieces[1:], strict=True):
            words = texts[number]
            if not text.startswith(words + piece, position):
                found = (form for form in _forms(words) if text.startswith(form + piece, position))
                if (form := next(found, None)) is None:
                    return None
                words = form
            starts.append(position + len(words))
            position += len(words) + len(piece)
        return starts if position == len(text) else None

    def turn(self, place: int, starts: list[int]) -> Span:
        """The turn of an assistant's message in the text that gave `starts`."""
        first, skip, last, keep = self._turns[place]
        return starts[first] + skip, starts[last] + keep

    def literal(self, starts: list[int]) -> list[Span]:
        """The runs of that text which people wrote."""
        ends = [start + len(piece) for start, piece in zip(starts, self._pieces, strict=True)]
        return [(start, stop) for start, stop in zip(ends, starts[1:], strict=False) if start < stop]


def _extents(text: str, draft: Draft, stand_ins: Iterable[tuple[int, int, int]]) -> list[Span | None]:
    """Where each message's words lie in an outline, given each stand-in's number, start and stop."""
    found: dict[int, list[Span]] = {}
    for number, start, stop in stand_ins:
        found.setdefault(draft.owners[number][0], []).append((start, stop))
    extents: list[Span | None] = [None] * len(draft.messages)
    for place in found.keys() - {_NO_MESSAGE}:
        (start, stop), content = found[place][-1], draft.messages[place]["content"]
        # White space and kept words may follow the last stand-in.
        rest = content.partition(text[start:stop])[2] if isinstance(content, str) else ""
        kept = next((tail for tail in (rest, rest.rstrip()) if text.startswith(tail, stop)), "")
        extents[place] = found[place][0][0], stop + len(kept)
    return extents


def _forms(text: str) -> list[str]:
    """The ways in which templates quote a text."""
    return [json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1], repr(text)[1:-1], text.strip()]
