"""Runs chat templates in Jinja's sandbox, with the filters, globals and tags that `transformers` gives them."""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.errors import ConfigError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SEARCHES = {"split", "rsplit", "partition", "rpartition", "startswith", "endswith", "replace", "find", "strip"}


class Program:
    """A compiled template."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        sandbox.filters["tojson"] = _to_json
        try:
            tree = sandbox.parse(source)
            self.sought = {text for text in _sought(tree) if isinstance(text, str) and text}
            """The strings that the template may look for in a message."""
            self._template = sandbox.from_string(tree)
        except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
            place = f" on line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise ConfigError(f"The chat template is not valid Jinja{place}: {error}. Mend it.") from None
        self._globals = {**sandbox.globals, "raise_exception": _raise}

    def render(self, variables: dict[str, Any]) -> str:
        """The template's output."""
        # A shared context spares copying the globals through a ChainMap, a third of a short chat's time.
        context = self._template.new_context(self._globals | variables, shared=True)
        return "".join(self._template.root_render_func(context))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # The same result as Jinja's, without raising an AttributeError for each `message.role`.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class _Generation(Extension):
    """Renders what `{% generation %}` encloses. Masks are found in the same way with the tag or without."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _sought(tree: nodes.Template) -> Iterator[Any]:
    places: list[nodes.Node] = [assign.node for assign in tree.find_all(nodes.Assign)]
    places += [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    places += [step.args[0] for step in tree.find_all(nodes.Filter) if step.name == "replace" and step.args]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            places += call.args[:1]
    return (place.value for place in places if isinstance(place, nodes.Const))
