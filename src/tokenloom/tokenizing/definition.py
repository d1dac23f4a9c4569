"""What a `tokenizer.json` says, read without building an engine."""

import re
from collections.abc import Iterator
from typing import Any

from tokenloom.tokenizing.protocol import AddedToken

Json = dict[str, Any]

MAX_VOCAB_SIZE = 1 << 24

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(0x100 + place) for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""The letter by which a byte-level vocabulary spells each byte."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def steps(component: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, with sequences flattened."""
    if component and component.get("type") == "Sequence":
        for step in next(value for value in component.values() if isinstance(value, list)):
            yield from steps(step)
    elif component:
        yield component


def added_tokens(definition: Json) -> list[AddedToken]:
    """The tokens that are found by their spelling."""
    return [
        AddedToken(token["id"], token["content"], *(bool(token.get(flag)) for flag in ("special", "lstrip", "rstrip")))
        for token in definition.get("added_tokens") or ()
    ]


def spellings(definition: Json) -> list[str | None]:
    """The token of each id; None for an id that is not in use."""
    vocab = definition["model"]["vocab"]
    by_id = dict(zip(vocab.values(), vocab, strict=True) if isinstance(vocab, dict) else enumerate(t for t, _ in vocab))
    by_id.update((token.id, token.content) for token in added_tokens(definition))
    if not by_id:
        raise ValueError("its vocabulary is empty, as before training")
    if min(by_id) < 0 or max(by_id) >= MAX_VOCAB_SIZE:
        raise ValueError(f"its ids do not lie from 0 to {MAX_VOCAB_SIZE - 1:,}")
    return list(map(by_id.get, range(max(by_id) + 1)))


def frame(definition: Json) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and those that it puts after."""
    prefix: list[int] = []
    suffix: list[int] = []
    for step in steps(definition.get("post_processor")):
        if "single" in step:
            items = [_template_ids(item, step) for item in step["single"]]
            if items.count(None) != 1:
                raise ValueError("its post-processor does not hold the text exactly once")
            text = items.index(None)
            prefix = [i for ids in items[:text] for i in ids or ()] + prefix
            suffix += [i for ids in items[text + 1 :] for i in ids or ()]
        elif "cls" in step:
            prefix, suffix = [step["cls"][1], *prefix], [*suffix, step["sep"][1]]
        elif step["type"] != "ByteLevel":
            raise ValueError(f"its post-processor {step['type']!r} is unknown")
    return prefix, suffix


def _template_ids(item: Json, template: Json) -> list[int] | None:
    source = template["special_tokens"][item["SpecialToken"]["id"]] if "SpecialToken" in item else item
    ids: list[int] | None = source.get("ids")
    return ids


def is_byte_level(definition: Json) -> bool:
    """Whether the vocabulary spells bytes with `BYTE_LETTERS`."""
    every = (step for part in ("normalizer", "pre_tokenizer", "decoder") for step in steps(definition.get(part)))
    return bool(definition["model"].get("byte_level")) or any(step.get("type") == "ByteLevel" for step in every)


def token_bytes(definition: Json) -> list[bytes]:
    """The bytes of text that each id stands for. A mark for the start or end of a word counts as a space."""
    model = definition["model"]
    inner, last = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    byte_level = is_byte_level(definition)
    to_bytes = {ord(letter): byte for byte, letter in BYTE_LETTERS.items()}
    whole_words = model.get("type") == "WordLevel"

    def convert(token: str) -> bytes:
        if model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if last:
            token = token.removesuffix(last) + " " * token.endswith(last)
        if inner and token.startswith(inner) and token != inner:
            token = token.removeprefix(inner)
        elif (inner or whole_words) and not (last or byte_level or token.startswith("▁")):
            token = " " + token
        if byte_level:
            return token.translate(to_bytes).encode("latin-1", errors="replace")
        return token.replace("▁", " ").encode()

    result = [convert(token) if token else b"" for token in spellings(definition)]
    for token in added_tokens(definition):
        text = token.content if byte_level else token.content.replace("▁", " ")
        result[token.id] = b"" if token.special else text.encode()
    return result
