"""The ways to tell a model where the documents of a packed row begin."""

from collections.abc import Callable
from typing import Any

import torch

from tokenloom.loading.batch import Batch

Form = Callable[[Batch, torch.dtype], dict[str, Any]]
"""Gives the keyword arguments that go with a batch's own `position_ids` and `use_cache=False`."""


def positions(batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    """Nothing more: most models see that the positions restart."""
    return {}


def lengths(batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    """What flash attention reads, and the document numbers for the recurrent layers of hybrid models."""
    edges, longest = batch.cu_seqlens, batch.max_seqlen
    return {
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": _document_numbers(batch),
    }


def mask(batch: Batch, dtype: torch.dtype) -> dict[str, Any]:
    """A 4D additive mask. Eager attention would add a boolean one to its scores, and leak."""
    numbers = _document_numbers(batch)
    hidden = ~(numbers[:, None, :, None] == numbers[:, None, None, :]).tril()
    return {"attention_mask": torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)}


FORMS: tuple[Form, ...] = (positions, lengths, mask)
"""From the cheapest to the dearest."""


def _document_numbers(batch: Batch) -> torch.Tensor:
    numbers: torch.Tensor = (batch["position_ids"] == 0).cumsum(-1, dtype=torch.int32) - 1
    return numbers
