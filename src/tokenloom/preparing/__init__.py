"""Runs units of work and commits the manifest."""
