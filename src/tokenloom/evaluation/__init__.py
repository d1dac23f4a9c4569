"""Measures a model on a corpus."""
