"""`tokenloom info`."""

from tokenloom.cli import options
from tokenloom.corpus.corpus import Corpus
from tokenloom.report.console import print_figures, print_json
from tokenloom.report.summary import summarize


def info(
    corpus: options.CorpusArgument,
    eos_id: options.EosIdOption = None,
    tokenizer: options.ForeignTokenizerOption = None,
    dtype: options.DtypeOption = None,
    json: options.JsonOption = False,
) -> None:
    """Print a corpus's size, lengths, tokenizer and what was skipped."""
    figures = summarize(Corpus.open(corpus, eos_id=eos_id, tokenizer=tokenizer, dtype=dtype))
    (print_json if json else print_figures)(figures)
