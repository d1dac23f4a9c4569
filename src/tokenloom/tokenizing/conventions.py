"""Work out a tokenizer's special tokens and chat templates from the files that came with it."""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom.tokenizing.definition import Json, added_tokens, frame
from tokenloom.tokenizing.finding import CONFIG, MODEL_CONFIG, MORE_TEMPLATES, TEMPLATE, TOKEN_MAP
from tokenloom.tokenizing.framing import Settings

# In lower case, the likeliest first: the end of a text comes before the end of a turn.
_USUAL_SPELLINGS = {
    "eos": (
        *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[eos]", "<|eos|>"),
        *("<\uff5cend▁of▁sentence\uff5c>", "<|end_of_turn_token|>", "<eod>", "<eot>", "<end>", "[end]"),
        *("[sep]", "<sep>", "<|im_end|>", "<|eot_id|>", "<|end|>"),
    ),
    "bos": ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[bos]", "<|bos|>"),
    "pad": ("<pad>", "[pad]", "<|pad|>", "<|padding|>"),
}


def read_settings(definition: Json, tokens: list[str | None], files: Mapping[str, bytes]) -> Settings:
    """The settings of the tokenizer with this definition, these tokens by id, and these files."""
    config = _read_object(files, TOKEN_MAP) | {k: v for k, v in _read_object(files, CONFIG).items() if v is not None}
    model_config = _read_object(files, MODEL_CONFIG)
    named = {
        role: spelling
        for role, token in config.items()
        if role.endswith("_token") and isinstance(spelling := _content(token), str)
    }
    added = added_tokens(definition)
    special_ids = {token.id for token in added if token.special}
    usual = {token.content.lower(): token.id for token in added}
    prefix, suffix = frame(definition)
    if not all(0 <= token_id < len(tokens) for token_id in prefix + suffix):
        raise ValueError("its post-processor adds an id that is not in its vocabulary")

    def choose(role: str, used: list[int]) -> int | None:
        spelling = named.get(f"{role}_token")
        if spelling is not None and spelling in tokens:
            return tokens.index(spelling)
        # A model's configuration often keeps a default id that means nothing in this vocabulary.
        stated = model_config.get(f"{role}_token_id")
        found = [i for i in (stated if isinstance(stated, list) else [stated]) if i in special_ids]
        found += used + [usual[name] for name in _USUAL_SPELLINGS[role] if name in usual]
        if found:
            named[f"{role}_token"] = tokens[found[0]] or ""
        return found[0] if found else None

    bos, eos, pad = choose("bos", prefix[:1]), choose("eos", suffix[-1:]), choose("pad", [])
    if eos is not None and suffix[-1:] != [eos]:
        suffix.append(eos)
    return Settings(len(tokens), bos, eos, pad, prefix, suffix, False, named, _templates(config, files))


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_object(files: Mapping[str, bytes], name: str) -> Json:
    try:
        value = json.loads(files.get(name, b"{}"))  # Not orjson: configurations may hold Infinity.
    except ValueError as error:
        raise ValueError(f"its {name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"its {name} is not a JSON object")
    return value


def _templates(config: Json, files: Mapping[str, bytes]) -> dict[str, str]:
    in_files = {
        "default" if name == TEMPLATE else name.removeprefix(f"{MORE_TEMPLATES}/").removesuffix(".jinja"): data
        for name, data in files.items()
        if name.endswith(".jinja")
    }
    if in_files:
        return {name: data.decode().replace("\r\n", "\n") for name, data in in_files.items()}
    given = config.get("chat_template") or {}
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return {"default": given} if isinstance(given, str) else dict(given)
