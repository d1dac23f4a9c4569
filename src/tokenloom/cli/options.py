"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

CorpusArgument = Annotated[str, Argument(metavar="CORPUS", help="A corpus's folder or URL, or another tool's files.")]
JsonOption = Annotated[bool, Option("--json", help="Print the figures as JSON.")]

_FOREIGN = "Another tool's token file"
EosIdOption = Annotated[int | None, Option(help="The id of its end token.", rich_help_panel=_FOREIGN)]
ForeignTokenizerOption = Annotated[str | None, Option(help="The tokenizer that made it.", rich_help_panel=_FOREIGN)]
DtypeOption = Annotated[str | None, Option(help="uint16 or uint32, where it does not say.", rich_help_panel=_FOREIGN)]
