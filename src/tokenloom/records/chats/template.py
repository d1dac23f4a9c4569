"""A chat template with its settings: from a conversation to text, the turns to score and what was left out."""

import datetime
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenloom.errors import ConfigError
from tokenloom.records.chats.dialect import CHAT, TOOL_NAME, TOOLS, Dialect, with_reasoning_aliases
from tokenloom.records.chats.jinja import Program
from tokenloom.records.chats.messages import Conversation, Message
from tokenloom.records.chats.outline import STAND_IN, Draft, Outline, Style, any_of
from tokenloom.records.chats.turns import TAG, Span, Turns
from tokenloom.records.lookup import as_text
from tokenloom.records.protocol import BadRecord
from tokenloom.tokenizing.protocol import AddedToken

_MAX_REMEMBERED = 1 << 22
"""Outlines are kept until they hold about this many characters."""


class Rendered(NamedTuple):
    """A chat as text."""

    text: str
    scored: list[Span]
    literal: list[Span]
    """What people wrote, if any of it spells a special token."""
    left_out: list[str]


class DateNeeded(ConfigError):
    """The template asked for the date, and none was given."""


class ChatTemplate:
    """Each chat is rendered once as it is, and that text is the document. Its outline only says where the turns are."""

    def __init__(self, source: str, variables: Mapping[str, Any], date: str | None, added: list[AddedToken]) -> None:
        self._program, self._date = Program(source), date
        self._variables = {"documents": None, "strftime_now": lambda form: self._strftime(form), **variables}
        self._dialect = Dialect(self._render)
        self._turns = Turns(self._dialect, [token.content for token in added], variables.get("eos_token"))
        special = {token.content for token in added if token.special}
        self._special = any_of(special)
        self._hazards = any_of({*special, *self._turns.marks, STAND_IN})
        marks = any_of(self._turns.marks)
        sought = {text for text in self._program.sought if not marks.search(text) and not text.isidentifier()}
        tags = {text.strip() for text in sought if re.fullmatch(TAG, text.strip())} - special
        plain = {text for text in sought if not self._special.search(text)}
        # The first style suits nearly all chats, and gives few shapes.
        self._styles = [
            Style(any_of(tags | self._turns.prefilled), any_of(tags), blanks=True),
            Style(any_of(sought | self._turns.prefilled), any_of(plain), blanks=False),
        ]
        self._outlines: dict[str, Outline] = {}
        self._remembered = 0
        self._shows_tools = TOOL_NAME in self._dialect.probe(CHAT, tools=True)
        try:
            self.render(Conversation(CHAT, TOOLS if self._dialect.needs_tools else None, [1, 3]))
        except BadRecord as bad:
            raise ConfigError(f"A plain chat of two exchanges cannot be scored. {bad.message}") from None

    def render(self, chat: Conversation) -> Rendered:
        """The text of `chat`. A chat whose turns cannot be placed with certainty is a bad record."""
        messages = list(map(self._dialect.adapt, chat.messages))
        text, fault = None, None
        for style in self._styles:
            draft = Draft(messages, chat.tools, style, self._hazards)
            if text is None:  # The draft has by now refused values that no template should see.
                text = as_text("messages", self._dialect.render(messages, chat.tools))
            try:
                outline = self._outline(draft)
            except BadRecord as bad:
                fault = bad
                continue
            if starts := outline.fit(text, draft.texts):
                spelled = len(self._special.findall(text)) != outline.special_tokens
                scored = [outline.turn(place, starts) for place in chat.scored]
                lost = outline.left_out + ["tools"] * bool(chat.tools and not self._shows_tools)
                return Rendered(text, scored, outline.literal(starts) if spelled else [], lost)
        raise fault or BadRecord(
            "content_rewritten",
            "The chat template rewrites this chat's text in a way that cannot be followed, so what to score is "
            "unknown. Remove the template's own markers from the messages, or give another template=.",
        )

    def _outline(self, draft: Draft) -> Outline:
        shape = repr((draft.messages, draft.tools))
        if (outline := self._outlines.get(shape)) is None:
            text = self._dialect.render(draft.messages, draft.tools)
            outline = Outline(text, draft, self._turns, self._special)
            if self._remembered > _MAX_REMEMBERED:
                self._outlines, self._remembered = {}, 0
            self._outlines[shape] = outline
            self._remembered += len(shape) + len(text)
        return outline

    def _render(self, messages: list[Message], tools: list[Any] | None, prompt: bool) -> str:
        chat = {"messages": list(map(with_reasoning_aliases, messages)), "add_generation_prompt": prompt}
        try:
            return self._program.render(self._variables | chat | {"tools": tools})
        except (DateNeeded, MemoryError):
            raise
        except Exception as error:  # A template can fail in any way that Python can.
            cause = f"{type(error).__name__}: {error!s:.300}"
            raise BadRecord("template_failed", f"The chat template refuses the chat ({cause}).") from None

    def _strftime(self, form: str) -> str:
        if self._date is None:
            raise DateNeeded("The chat template writes the date into chats. Give one, as in date='2025-01-31'.")
        return datetime.date.fromisoformat(self._date).strftime(form)
