"""Learns from made-up chats in which form a template wants contents and tool calls, and converts messages to it."""

from collections.abc import Callable
from itertools import product
from typing import Any

from tokenloom.errors import ConfigError
from tokenloom.records.chats.messages import REASONING, Message, json_text, parse_json
from tokenloom.records.protocol import BadRecord

Render = Callable[[list[Message], list[Any] | None, bool], str]
"""From messages, tools and whether to add the generation prompt, to text."""

ASK, ANSWER, ASK_AGAIN, ANSWER_AGAIN, RESULT, ARGUMENT = (f"Probe{letter}Text" for letter in "ABCDEF")
TOOL_NAME = "probe_tool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": TOOL_NAME, "description": "Probe.", "parameters": _PARAMETERS}}]

_ARGUMENTS = {"key": ARGUMENT}
_CALL = {"type": "function", "id": "call00001", "function": {"name": TOOL_NAME, "arguments": _ARGUMENTS}}
CHAT: list[Message] = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, [ASK, ANSWER, ASK_AGAIN, ANSWER_AGAIN], strict=True)
]
TOOL_CHAT: list[Message] = [
    CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": RESULT, "name": TOOL_NAME, "tool_call_id": "call00001"},
    CHAT[3],
]


class Dialect:
    """The forms that a template takes. A message keeps its own form wherever the template renders that properly."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.needs_null = False
        """Whether calls are shown only beside a null content, as by DeepSeek R1's first template."""
        self._needs_parts, self.needs_tools = self._learn_basics()
        self._takes_parts: dict[str, bool] = {}
        if ARGUMENT not in "".join(self._calls()):
            self.needs_null = True  # It stays so only if that brings the call out.
            self.needs_null = ARGUMENT in "".join(self._calls())
        self._takes_object, self._takes_string = _argument_forms(*self._calls())

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        """The text of messages that are adapted."""
        if self.needs_null:
            messages = [m | {"content": None} if "tool_calls" in m and not m["content"] else m for m in messages]
        return self._render(messages, tools, prompt)

    def adapt(self, message: Message) -> Message:
        """`message` as the template wants it."""
        content = message["content"]
        if isinstance(content, list):
            if not self._needs_parts and not self._renders_parts(message["role"]):
                message = message | {"content": "".join(part["text"] for part in content)}
        elif self._needs_parts:
            message = message | {"content": [{"type": "text", "text": content}]}
        if "tool_calls" in message:
            calls = [call | {"function": self._function(call["function"])} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        return message

    def probe(self, messages: list[Message], prompt: bool = False, tools: bool = False) -> str:
        """A made-up chat rendered, or nothing if the template refuses it."""
        return self._try(list(map(self.adapt, messages)), prompt, tools)

    def _try(self, messages: list[Message], prompt: bool = False, tools: bool = False) -> str:
        try:
            return self.render(messages, TOOLS if tools or self.needs_tools else None, prompt)
        except BadRecord:
            return ""

    def _learn_basics(self) -> tuple[bool, bool]:
        causes = []
        for tools, parts in product((False, True), repeat=2):
            try:
                text = self._render([_in_parts(m) if parts else m for m in CHAT], TOOLS if tools else None, False)
            except BadRecord as bad:
                causes.append(bad.message)
                continue
            if all(message["content"] in text for message in CHAT):
                return parts, tools
            causes.append("The chat template leaves out or changes the words of a message.")
        raise ConfigError(f"A plain chat of two exchanges cannot be rendered. {causes[0]} Give another template=.")

    def _renders_parts(self, role: str) -> bool:
        if role not in self._takes_parts:
            chat = TOOL_CHAT if role == "tool" else CHAT
            if role not in ("user", "assistant", "tool"):
                chat = [{"role": role, "content": RESULT}, *chat]
            plain = list(map(self.adapt, chat))
            listed = [_in_parts(m) if m["role"] == role and m["content"] else m for m in plain]
            # Other templates drop a list, fail on it or print it as Python does.
            self._takes_parts[role] = "".join(self._try(listed).split()) == "".join(self._try(plain).split()) != ""
        return self._takes_parts[role]

    def _calls(self) -> list[str]:
        """A call rendered with its arguments as an object, and as JSON text."""
        ask, turn = (_in_parts(message) if self._needs_parts else message for message in TOOL_CHAT[:2])
        functions = [{"name": TOOL_NAME, "arguments": form} for form in (_ARGUMENTS, json_text(_ARGUMENTS))]
        return [self._try([ask, turn | {"tool_calls": [_CALL | {"function": f}]}], tools=True) for f in functions]

    def _function(self, function: Message) -> Message:
        arguments = function["arguments"]
        if isinstance(arguments, str) and not self._takes_string:
            return function | {"arguments": parse_json(f"The call of {function['name']!r:.60}", arguments)}
        if not isinstance(arguments, str) and not self._takes_object:
            return function | {"arguments": json_text(arguments)}
        return function


def with_reasoning_aliases(message: Message) -> Message:
    """Templates read reasoning under several names."""
    return message | dict.fromkeys(REASONING, message[REASONING[0]]) if REASONING[0] in message else message


def _argument_forms(from_object: str, from_text: str) -> tuple[bool, bool]:
    """Whether a call's arguments may be an object, and whether they may be JSON text."""
    # Text must not be quoted once more, nor an object printed as Python does.
    if json_text(_ARGUMENTS) in from_text and (ARGUMENT not in from_object or str(_ARGUMENTS) in from_object):
        return False, True
    return True, from_object == from_text


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
