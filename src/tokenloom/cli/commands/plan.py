"""`tokenloom plan`."""

from tokenloom.cli.batching import StepsOption, TokensOption, takes_loader
from tokenloom.cli.options import JsonOption
from tokenloom.loading.loader import Loader
from tokenloom.report.console import print_json, print_table
from tokenloom.report.summary import ledger_caption, ledger_table


@takes_loader
def plan(loader: Loader, steps: StepsOption = None, tokens: TokensOption = None, json: JsonOption = False) -> None:
    """Count what a run would score, leave unscored, drop, pad and repeat."""
    ledger = loader.ledger(steps=steps, tokens=tokens)
    if json:
        print_json(ledger)
    else:
        print_table(ledger_table(ledger))
        print(ledger_caption(ledger))
