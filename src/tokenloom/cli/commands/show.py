"""`tokenloom show`."""

from typing import Annotated

from typer import Option

from tokenloom.cli import batching
from tokenloom.cli.options import CorpusArgument
from tokenloom.report.console import print_batch


def show(
    corpus: CorpusArgument,
    step: Annotated[int, Option(help="The step to show.")] = 0,
    layout: batching.LayoutOption = None,
    length: batching.LengthOption = None,
    settings: batching.SetOption = None,
    batch_size: batching.BatchSizeOption = 2,
    seed: batching.SeedOption = 0,
    shuffle: batching.ShuffleOption = None,
) -> None:
    """Print a decoded batch: its documents, their files and lines, and what is scored, unscored and padding."""
    print_batch(batching.loader_from(corpus, layout, length, settings, batch_size, seed, shuffle).batch_at(step))
