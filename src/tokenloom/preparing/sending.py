"""Packs the caller's code and records for a worker. Nothing that is stored goes through here."""

import io
import pickle
import sys
from contextlib import ExitStack
from functools import cache
from types import FunctionType
from typing import Any

from tokenloom.errors import ConfigError


def pack(value: Any) -> bytes:
    """`value` as bytes. Code that a worker could not import, such as a notebook's or a script's, is included."""
    import cloudpickle

    def reducer_override(pickler: Any, item: Any) -> Any:
        module = sys.modules.get(item.__module__) if isinstance(item, FunctionType | type) else None
        registered = cloudpickle.list_registry_pickle_by_value
        if module and not _importable(module.__name__) and module.__name__ not in registered():
            cloudpickle.register_pickle_by_value(module)
            cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.Pickler.reducer_override(pickler, item)

    packer = type("Packer", (cloudpickle.Pickler,), {"reducer_override": reducer_override})
    try:
        with ExitStack() as cleanup:
            packer(stream := io.BytesIO()).dump(value)
    except Exception as error:
        raise _cannot_travel(error, "Create what it holds inside the transform") from error
    return stream.getvalue()


def unpack(data: bytes) -> Any:
    """The reverse of `pack`."""
    try:
        return pickle.loads(data)
    except Exception as error:
        raise _cannot_travel(error, "Install what it imports wherever workers run") from error


@cache
def _importable(name: str) -> bool:
    """Whether a module can be found by its name, which one that was loaded straight from a file cannot."""
    if not str(getattr(sys.modules[name], "__file__", None)).endswith(".py") or name == "__main__":
        return True  # cloudpickle does the right thing with these.
    parts, places = name.split("."), None
    for depth in range(1, len(parts) + 1):
        specs = (finder.find_spec(".".join(parts[:depth]), places) for finder in sys.meta_path)
        if (spec := next(filter(None, specs), None)) is None:
            return False
        places = list(spec.submodule_search_locations or ())
    return True


def _cannot_travel(error: Exception, remedy: str) -> ConfigError:
    return ConfigError(
        f"The transform or a record cannot be sent to a worker process ({type(error).__name__}: {error}). "
        f"{remedy}, or use workers=1 on one machine."
    )
