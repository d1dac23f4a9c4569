"""Put the JSON of `tokenizers` 1.0 in the earlier format, which gigatoken, `transformers` and both versions read."""

import re
from typing import Any

from tokenloom.tokenizing.definition import Json, steps

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIALECT = re.compile(r"(?<!\[)\^|\$|[\d,]\}\+|\(\?[a-z]*[ms]")
"""Anchors, possessive counts and flags, which mean other things to the earlier format's regex engine."""


class _NoEquivalent(Exception):
    pass


def is_classic(definition: Json) -> bool:
    """Whether the definition is in the earlier format."""
    return definition.get("version") != "2.0"


def to_classic(definition: Json) -> Json:
    """The same tokenizer in the earlier format, or `definition` itself where that format cannot express it."""
    if is_classic(definition) or any(token.get("control") for token in definition["added_tokens"]):
        return definition
    try:
        return {
            "version": "1.0",
            "added_tokens": [_without(token, "control") for token in definition["added_tokens"]],
            "normalizer": _plain_patterns(definition.get("normalizer")),
            "pre_tokenizer": _pre_tokenizer(definition),
            "post_processor": _post_processor(definition),
            "decoder": _plain_patterns(definition.get("decoder")),
            "model": _without(definition["model"], "byte_level"),
        }
    except _NoEquivalent:
        return definition


def _without(component: Json, key: str) -> Json:
    return {name: value for name, value in component.items() if name != key}


def _plain_patterns(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain_patterns(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "syntax" not in value:
        return {key: _plain_patterns(item) for key, item in value.items()}
    if value["syntax"] != "oniguruma" and _DIALECT.search(value["pattern"]):
        raise _NoEquivalent
    return value["pattern"]


def _split(pattern: Json, behavior: str = "Isolated") -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def _pre_tokenizer(definition: Json) -> Json | None:
    given = steps(_plain_patterns(definition.get("pre_tokenizer")))
    parts = [_split({}) | step if step["type"] == "Split" else step for step in given]
    marker = definition.get("piece_normalizer")
    if definition["model"].get("byte_level"):
        by_words = parts[-1:] == [_split({"Regex": _GPT2_WORDS})]
        parts = parts[:-1] if by_words else parts
        if marker and (parts or marker["type"] != "PrefixSpace"):
            raise _NoEquivalent
        parts.append(
            {"type": "ByteLevel", "add_prefix_space": bool(marker), "trim_offsets": True, "use_regex": by_words}
        )
    elif marker:
        parts = _metaspace(marker, parts)
    return {"type": "Sequence", "pretokenizers": parts} if len(parts) > 1 else next(iter(parts), None)


def _metaspace(marker: Json, parts: list[Json]) -> list[Json]:
    if marker["type"] != "Metaspace" or parts not in (
        [],
        [_split({"String": marker["replacement"]}, "MergedWithNext")],
    ):
        raise _NoEquivalent
    step = {"type": "Metaspace", "replacement": marker["replacement"], "prepend_scheme": marker["prepend"]}
    if marker["whitespace_match"] == "only_space":
        return [step | {"split": bool(parts)}]
    if not parts or marker["prepend"] != "always":
        raise _NoEquivalent
    return [{"type": "WhitespaceSplit"}, step | {"split": True}]


def _post_processor(definition: Json) -> Json | None:
    template = definition.get("post_processor")
    if not template:
        return None
    if "single" not in template:
        raise _NoEquivalent
    spelled = {token["id"]: token["content"] for token in definition["added_tokens"]}
    special: Json = {}

    def convert(item: Json) -> Json:
        if "seq" in item:
            return {"Sequence": {"id": item["seq"], "type_id": item.get("type_id", 0)}}
        tokens = [spelled.get(token_id, str(token_id)) for token_id in item["ids"]]
        name = "".join(tokens)
        special[name] = {"id": name, "ids": item["ids"], "tokens": tokens}
        return {"SpecialToken": {"id": name, "type_id": item.get("type_id", 0)}}

    forms = {form: [convert(item) for item in template.get(form) or ()] for form in ("single", "pair")}
    return {"type": "TemplateProcessing", **forms, "special_tokens": special}
