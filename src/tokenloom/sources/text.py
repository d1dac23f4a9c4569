"""Text files, read whole, by line or by paragraph. CRLF is read as LF."""

import re
from collections.abc import Iterator
from itertools import groupby

from tokenloom.sources.content import Content, bad_bytes, count_lines
from tokenloom.sources.types import Raw, Reading, RecordBatch

_TO_LAST_BLANK_LINE = re.compile(rb".*\n[ \t\r]*+\n", re.DOTALL)


def parts(content: Content, reading: Reading) -> Iterator[Raw]:
    """Runs of whole records."""
    line, held = content.line, b""
    while data := content.read_lines(len(held)):
        held += data
        if end := _last_record_end(held, reading.split):
            ready, held = held[:end], held[end:]
            yield content.raw(_parse, line, ready, end)
            line = content.line - count_lines(held)
    if held or reading.split == "file":
        yield content.raw(_parse, line, held, len(held))


def _last_record_end(data: bytes, split: str) -> int:
    if split == "paragraph" and (match := _TO_LAST_BLANK_LINE.match(data)):
        return match.end()
    return len(data) if split == "line" else 0


def _parse(raw: Raw, reading: Reading) -> RecordBatch:
    data: bytes = raw.data.replace(b"\r\n", b"\n") if b"\r" in raw.data else raw.data
    # Decoding line by line keeps one wide character from widening a whole batch.
    lines = [data] if reading.split == "file" else data.removesuffix(b"\n").split(b"\n")
    try:
        texts, clean = list(map(bytes.decode, lines)), True
    except UnicodeDecodeError:
        texts, clean = [line.decode(errors="surrogateescape") for line in lines], False
    found = list(_split(enumerate(texts, raw.first_line), reading))
    faults = [] if clean else [bad_bytes(line, text.encode(errors="surrogateescape")) for line, text in found]
    if faults:
        found = [record for record, fault in zip(found, faults, strict=True) if not fault]
    key = reading.text_field
    return RecordBatch(
        raw.file, [line for line, _ in found], [{key: text} for _, text in found], [*filter(None, faults)]
    )


def _split(lines: Iterator[tuple[int, str]], reading: Reading) -> Iterator[tuple[int, str]]:
    if reading.split != "paragraph":
        return lines if reading.keep_blank else (line for line in lines if line[1] and not line[1].isspace())
    runs = (list(run) for filled, run in groupby(lines, lambda line: bool(line[1].strip())) if filled)
    return ((run[0][0], "\n".join([text for _, text in run])) for run in runs)
