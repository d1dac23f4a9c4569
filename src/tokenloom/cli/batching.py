"""The options that say how a corpus becomes batches."""

from typing import Annotated

from typer import Option

import tokenloom
from tokenloom.checks import require_choice
from tokenloom.cli.encoding import settings_for
from tokenloom.corpus.corpus import Corpus
from tokenloom.loading.loader import Loader

LAYOUTS = ("chunks", "packed", "padded", "windows", "lanes", "document-lanes")
_SHORT_ROW = 128

LayoutOption = Annotated[
    str | None, Option(help=f"One of {', '.join(LAYOUTS)}.", show_default="padded with loss masks, else chunks")
]
LengthOption = Annotated[int | None, Option(help="The width of a row.", show_default=f"{_SHORT_ROW}, unless padded")]
SetOption = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other argument of the layout.")]
BatchSizeOption = Annotated[int, Option(help="The rows of a batch.")]
SeedOption = Annotated[int, Option(help="The loader's seed.")]
ShuffleOption = Annotated[bool | None, Option(help="Whether to shuffle.", show_default="as the layout does")]


def loader_from(
    path: str,
    layout: str | None,
    length: int | None,
    settings: list[str] | None,
    batch_size: int,
    seed: int,
    shuffle: bool | None,
) -> Loader:
    """The loader that the options describe, as one process sees it."""
    corpus = Corpus.open(path)
    store = corpus._view.store
    name = layout or ("padded" if store.masked or store.two_sided else "chunks")
    kind = getattr(tokenloom, require_choice("--layout", name.lower(), LAYOUTS).title().replace("-", ""))
    if length is None and kind is not tokenloom.Padded:
        length = _SHORT_ROW
    arguments = settings_for(kind, f"--layout {name}", settings, corpus=corpus, length=length)
    return Loader(kind(**arguments), batch_size, seed=seed, shuffle=shuffle, world_size=1, tensors="numpy")
