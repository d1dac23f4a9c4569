"""Where tokenloom keeps what it can make again."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, under `TOKENLOOM_CACHE` or else the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tokenloom"
    return Path(os.environ.get("TOKENLOOM_CACHE") or default).expanduser() / kind
