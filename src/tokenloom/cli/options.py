"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

CorpusArgument = Annotated[str, Argument(metavar="CORPUS", help="A corpus's folder or URL.")]
JsonOption = Annotated[bool, Option("--json", help="Print the figures as JSON.")]
