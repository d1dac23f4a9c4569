"""The stored format, and reading, writing and viewing corpora."""
