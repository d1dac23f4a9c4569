"""Prints figures and decoded batches in a terminal. Users' text is never read as markup or as control codes."""

from collections.abc import Mapping
from typing import Any

import orjson
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tokenloom.layouts.plan import MAIN
from tokenloom.loading.batch import Batch
from tokenloom.report.runs import place_of, runs_of
from tokenloom.terminal import printable

_COLOURS = ("cyan", "yellow", "green", "magenta", "bright_blue", "red")


def print_json(figures: Any) -> None:
    """Print figures as one line of JSON."""
    print(orjson.dumps(figures, option=orjson.OPT_SERIALIZE_NUMPY).decode())


def print_figures(figures: Mapping[str, Any]) -> None:
    """Print a line for each figure that has a value."""
    shown = {name.replace("_", " "): value for name, value in figures.items() if value not in (None, {}, [])}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        print(f"{name:<{width}}  {printable(_spelled(value))}")


def print_batch(batch: Batch) -> None:
    """Print each row's documents in turn, a colour each. The margin says what is scored, also without colours."""
    console, rows = Console(highlight=False), runs_of(batch)
    width = sum(run.length for run in rows[0])
    console.print(Text(f"Step {batch.step}: {len(rows)} x {width:,} positions, {batch.num_targets:,} targets", "bold"))
    if "targets" in batch:
        console.print("These are the inputs. A position is scored when the model must predict what follows it.")
    colours: dict[tuple[str, int], str] = {}
    for number, row in enumerate(rows):
        console.print(Text(f"\nRow {number}", "bold"))
        span, colour = None, ""
        for run in row:
            if run.span is not None and run.span is not span:
                span = run.span
                colour = colours.setdefault((span.source, span.document), _COLOURS[len(colours) % len(_COLOURS)])
                source = "" if span.source == MAIN else f"{span.source}: "
                console.print(Text(printable(f"  {source}{place_of(span)}"), f"bold {colour}"), soft_wrap=True)
            style = {"scored": colour, "unscored": f"dim italic {colour}", "padding": "dim reverse"}[run.kind]
            line = Table.grid(padding=(0, 1))
            line.add_column(width=8)
            line.add_column(overflow="fold")
            line.add_row(Text(run.kind, "dim"), Text(printable(run.text), style))
            console.print(Padding(line, (0, 0, 0, 4), expand=False))


def _spelled(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_spelled(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_spelled, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4g}" if isinstance(value, float) else str(value)
