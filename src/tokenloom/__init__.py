"""Turn text into exact, resumable training batches for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    pass

# Names load on first use, so that a worker or a command pays only for the packages it needs.
_HOMES = {
    "prepare": "preparing.prepare",
    "Text": "records.text",
    "Tokens": "records.tokens",
    "Completion": "records.completion",
    "Marked": "records.marked",
    "Chat": "records.chat",
    "Preference": "records.preference",
    "Fields": "records.fields",
    "Vectors": "records.vectors",
    "Sentences": "records.sentences",
    "Vocab": "tokenizing.vocab",
    "Corpus": "corpus.corpus",
    "Chunks": "layouts.chunks",
    "Packed": "layouts.packed",
    "Padded": "layouts.padded",
    "Windows": "layouts.windows",
    "Lanes": "layouts.lanes",
    "DocumentLanes": "layouts.document_lanes",
    "Mix": "layouts.mix",
    "Batch": "loading.batch",
    "Loader": "loading.loader",
    "Rows": "loading.rows",
    "Stream": "preparing.stream",
    "DecoderTokens": "loading.decoder_tokens",
    "perplexity": "evaluation",
    "TokenloomError": "errors",
    "ConfigError": "errors",
    "InputError": "errors",
    "CorruptCorpus": "errors",
    "StateMismatch": "errors",
    "TokenloomWarning": "errors",
}


def __getattr__(name: str) -> Any:
    if name == "presets":
        return import_module("tokenloom.presets")
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"tokenloom.{_HOMES[name]}"), name)
    return globals()[name]
