"""What the loading benchmarks share: a corpus of real text, and rates measured in turn."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from harness import WORK, Spread, python_source

import tokenloom as tl


def python_corpus() -> Path:
    """300 MB of Python source under GPT-2's tokenizer."""
    tl.prepare(python_source(), WORK / "python-corpus", tokenizer="openai-community/gpt2")
    return WORK / "python-corpus"


def token_rates(
    contenders: dict[str, Callable[[], Iterable[dict]]], repeats: int = 5, seconds: float = 1.0
) -> dict[str, Spread]:
    """Millions of tokens a second, over an epoch or `seconds`. Contenders take turns, so that drift hits all alike."""
    rates = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, batches in contenders.items():
            tokens, started = 0, time.perf_counter()
            for batch in batches():
                tokens += batch["input_ids"].numel()
                if time.perf_counter() - started > seconds:
                    break
            rates[name].append(tokens / (time.perf_counter() - started) / 1e6)
    return {name: Spread.of(found[1:]) for name, found in rates.items()}
