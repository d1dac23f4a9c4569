import pickle
from typing import NamedTuple

import pytest

from tokenloom.sources import Reading, blocks, content, cut, find_files, read, units


class Result(NamedTuple):
    records: list
    lines: list
    bad: list

    @property
    def texts(self):
        return [record["text"] for record in self.records]

    @property
    def faults(self):
        return [(bad.line, bad.reason) for bad in self.bad]


def gather(batches):
    assert all(len(batch.lines) == len(batch.records) for batch in batches)
    return Result(
        [record for batch in batches for record in batch.records],
        [line for batch in batches for line in batch.lines.tolist()],
        [bad for batch in batches for bad in batch.bad],
    )


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def load():
    """Reads inputs directly and through blocks, as other processes would, and checks that the two agree."""

    def run(inputs, **options):
        reading = Reading(**options)
        files = find_files(inputs)
        sources = [inputs] if files is None else [sent(piece) for file in files for piece in cut(file, reading)]
        direct = [batch for source in sources for batch in read(source, reading)]
        shared = [b for source in sources for block in blocks(source, reading) for b in read(sent(block), reading)]
        assert repr(gather(direct)) == repr(gather(shared))
        assert sum(batch.consumed for batch in direct) == sum(file.size for file in files or ())
        return gather(direct)

    return run


@pytest.fixture
def write(tmp_path):
    def save(name, data):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return save


@pytest.fixture
def tiny_units(monkeypatch):
    """Makes pieces and reads so small that a few kilobytes meet every kind of boundary."""
    monkeypatch.setattr(units, "MIN_PIECE_BYTES", 256)
    monkeypatch.setattr(units, "BATCH_BYTES", 64)
    monkeypatch.setattr(content, "BATCH_BYTES", 64)
