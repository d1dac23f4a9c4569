"""Lightning: a `DataModule` that shards once, scales losses by tokens and resumes exactly."""

from importlib.util import find_spec

from tokenloom.errors import ConfigError

if find_spec("lightning") is None:
    raise ConfigError('tokenloom.lightning needs Lightning. Install it with: pip install ".[lightning]"')

from tokenloom.lightning.module import DataModule

__all__ = ["DataModule"]
