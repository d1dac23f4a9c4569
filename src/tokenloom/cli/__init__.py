"""The command line. Each module of `commands` is one command: the function that has the module's name."""

import atexit
import gc
import os
import pkgutil
import sys
import warnings
from importlib import import_module

import typer

from tokenloom.cli import commands
from tokenloom.errors import TokenloomError
from tokenloom.terminal import printable


def main() -> None:
    """Run the command in `sys.argv`. Faults in the user's data or settings are printed without a traceback."""
    # As NumPy is imported, these threads spin on the cores that workers need. No command has work for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # Searching every module for garbage would only delay the exit.
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Turn text into exact, resumable training batches for language models.")(lambda: None)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    # A command starts sooner without the imports of the others.
    for name in [name for name in names if name in sys.argv[1:2]] or names:
        app.command()(getattr(import_module(f"{commands.__name__}.{name}"), name))
    warnings.showwarning = lambda message, *_, **__: _report("warning", message)
    try:
        app(prog_name="tokenloom")
    except (TokenloomError, OSError) as error:
        _report("error", error)
        sys.exit(1)


def _report(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)
