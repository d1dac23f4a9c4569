import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokenloom.preparing.identity import identity_of

SOURCE = """
import dataclasses, enum, functools, logging, re, typing
import numpy as np
import helpers

WORDS = {"one", "two", "three"}
PATTERN = re.compile("a+")
TABLE = np.array([10, 11])
LOG = logging.getLogger("mine")
UNUSED = 12

class Mode(enum.Enum):
    FAST = 13

class Pair(typing.NamedTuple):
    left: int = 14

@dataclasses.dataclass
class Base:
    limit: int = 15
    @property
    def half(self): return 16
    @staticmethod
    def fixed(): return 17

class Cleaner(Base):
    def clean(self, text): return super().fixed() + 18

@functools.lru_cache
def cached(text): return 19

@functools.singledispatch
def _unused(text): return 0

def recursive(n): return recursive(n - 20) if n else [WORDS for _ in range(21)]

def make(bound):
    def transform(record, default=22, *, keyword=23, extra=None):
        from late import VALUE
        return bound, PATTERN, TABLE, LOG, Mode.FAST, Pair(), cached, recursive, helpers.strip, method, np.sum, 24
    return transform

method = Cleaner(25).clean
transform = functools.partial(make(26), extra=27)
"""
FILES = {"script": SOURCE, "helpers": "def strip(text): return 28", "late": "VALUE = 29"}


@pytest.fixture
def identity(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def identity(old="", new=""):
        for name, text in FILES.items():
            Path(f"{name}.py").write_text(text.replace(old, new))
        try:
            return identity_of(__import__("script").transform)
        finally:
            for name in FILES:
                sys.modules.pop(name, None)

    return identity


@pytest.mark.parametrize("old", ["two", "a+", "10", *map(str, range(13, 30))])
def test_a_change_to_anything_that_a_function_reaches_is_seen(identity, old):
    changed = identity(old, "99")
    assert changed not in (None, identity())


@pytest.mark.parametrize(("old", "new"), [("12", "99"), ("WORDS =", "# A comment.\n\nWORDS =")])
def test_comments_and_unused_globals_do_not_count(identity, old, new):
    assert identity(old, new) == identity()


def test_other_processes_agree(identity):
    code = "import script, tokenloom.preparing.identity as i; print(i.identity_of(script.transform))"
    expected = identity()
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == expected


@pytest.mark.parametrize("new", ["eval('x')", "globals()", "(lambda: exec(record))"])
def test_code_that_may_reach_anything_has_no_identity(identity, new):
    assert identity("24", new) is None
