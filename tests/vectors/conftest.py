import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenloom as tl


@pytest.fixture
def write(tmp_path):
    """A function that saves rows, or a table, as a Parquet file."""

    def write(rows, name="data.parquet", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options)
        return path

    return write


@pytest.fixture
def prepare(tmp_path):
    """`tl.prepare` into a new folder."""
    folders = (tmp_path / f".corpus-{number}" for number in itertools.count())
    return lambda inputs, record, **options: tl.prepare(inputs, next(folders), record=record, **options)


@pytest.fixture(params=["prepared", "streamed"])
def data(request, prepare):
    """A function that gives a corpus, or a stream with small buffers."""
    if request.param == "prepared":
        return prepare
    return lambda inputs, record, **options: tl.Stream(inputs, record=record, buffer_tokens=23, **options)


@pytest.fixture(scope="session")
def documents():
    """A function that makes rows. A vector is [row, place, side], and its sentence spells the same."""

    def documents(count, first=0, seed=0):
        rows, random = [], np.random.default_rng(seed)
        for number in range(first, first + count):
            row = {"id": number}
            for side, name in enumerate(("source", "target"), 1):
                row[name] = [[float(number), float(place), float(side)] for place in range(random.integers(1, 8))]
                row[f"{name}_sentences"] = [str([int(x) for x in vector]) for vector in row[name]]
            rows.append(row)
        return rows

    return documents


@pytest.fixture(scope="session")
def read_all():
    """A function that gives the documents of a corpus or a stream, in order, as lists."""

    def read_all(data):
        loader = tl.Loader(tl.Padded(data), 7, shuffle=False, tensors="numpy")
        rows = (
            (row, mask) for batch in loader for row, mask in zip(batch["vectors"], batch["attention_mask"], strict=True)
        )
        return [row[mask == 1].tolist() for row, mask in rows]

    return read_all
