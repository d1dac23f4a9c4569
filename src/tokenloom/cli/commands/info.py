"""`tokenloom info`."""

from tokenloom.cli.options import CorpusArgument, JsonOption
from tokenloom.corpus.corpus import Corpus
from tokenloom.report.console import print_figures, print_json
from tokenloom.report.summary import summarize


def info(corpus: CorpusArgument, json: JsonOption = False) -> None:
    """Print a corpus's size, lengths, tokenizer and what was skipped."""
    (print_json if json else print_figures)(summarize(Corpus.open(corpus)))
