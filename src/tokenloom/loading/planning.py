"""Chooses the plan for a layout and a loader's settings."""

from dataclasses import replace

from tokenloom.errors import ConfigError
from tokenloom.layouts.layout import Layout, PlanLayout, RowLayout
from tokenloom.layouts.mix import Mix
from tokenloom.layouts.plan import Dealing, Plan
from tokenloom.loading.batcher import Batcher
from tokenloom.loading.pools import Pools


def require_layout(layout: object) -> None:
    """Refuse what is no layout; most often, that is the corpus itself."""
    if not isinstance(layout, Layout):
        raise ConfigError(f"{type(layout).__name__} is not a layout. Give one such as Chunks(corpus, 1024).")


def make_plan(
    layout: Layout,
    dealing: Dealing,
    max_tokens: int | None = None,
    group_by_length: bool = False,
    min_batch_size: int = 1,
) -> Plan:
    """The epochs of `layout`."""
    if isinstance(layout, PlanLayout):
        if max_tokens or group_by_length:
            raise ConfigError(
                f"{type(layout).__name__} keeps its rows in place, so it takes neither max_tokens nor "
                "group_by_length. Give batch_size alone."
            )
        return layout._plan(dealing)
    assert isinstance(layout, RowLayout | Mix)
    if max_tokens and isinstance(layout, Mix):
        layout = replace(layout, sources={name: source._within(max_tokens) for name, source in layout.sources.items()})
    elif max_tokens and isinstance(layout, RowLayout):
        layout = layout._within(max_tokens)
    drawn = Batcher(layout, dealing)
    if not max_tokens and not group_by_length:
        return drawn
    return Pools(drawn, dealing, max_tokens, min_batch_size, apart=isinstance(layout, Mix) and layout.block > 1)
