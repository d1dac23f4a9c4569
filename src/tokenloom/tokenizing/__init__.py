"""Tokenizers of every form, behind one small protocol."""

from tokenloom.tokenizing.loading import load_tokenizer, restore_tokenizer
from tokenloom.tokenizing.protocol import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer", "restore_tokenizer"]
