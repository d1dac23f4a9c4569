"""What the benchmarks share: repeated measurements, the cost of a command, result tables and real text."""

import json
import os
import statistics
import subprocess
import sysconfig
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

WORK = Path(__file__).resolve().parents[1] / "build" / "bench"
MB = 10**6


class Spread(NamedTuple):
    """The median of some measurements, and their range. It formats as `median (low-high)`."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Spread":
        return Spread(statistics.median(values), min(values), max(values))

    def __format__(self, spec: str) -> str:
        median, low, high = (format(value, spec) for value in self)
        return median if low == high else f"{median} ({low}-{high})"


def timed(function: Callable[[], object], repeats: int = 5) -> Spread:
    """The seconds that a call takes."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - started)
    return Spread.of(seconds)


class Cost(NamedTuple):
    """What a command and all its descendants used. `peak_bytes` is the highest sum of their resident memory."""

    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


def run_command(command: Sequence[object], **options) -> Cost:
    """Run a command to its end, which must be a success."""
    peak, ended = 0, threading.Event()

    def watch(root: psutil.Process) -> None:
        nonlocal peak
        while not ended.wait(0.05):
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))

    before, started = os.times(), time.perf_counter()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
    watcher = threading.Thread(target=watch, args=[process])
    watcher.start()
    try:
        output, errors = process.communicate()
        seconds, after = time.perf_counter() - started, os.times()
    finally:
        ended.set()
        watcher.join()
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{errors.decode()}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, cpu_seconds, peak, output.decode())


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print results as a Markdown table."""
    cells = [list(map(str, row)) for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)


def python_source(megabytes: int = 300) -> Path:
    """A JSON Lines file of installed Python source, a file a record. Source is repeated only once all is used."""
    path = WORK / f"python-{megabytes}.jsonl"
    if path.exists():
        return path
    roots = {Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib")}
    sources = sorted({source for root in roots for source in root.rglob("*.py") if source.is_file()})
    WORK.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    with partial.open("wb") as out:
        while out.tell() < megabytes * MB:
            for source in sources:
                text = source.read_text(encoding="utf-8", errors="replace")
                line = json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n"
                # `datasets` fails on a longer line, and the peers would read this spelling as the special token.
                if text and len(line) < MB and "<|endoftext|>" not in text and out.tell() < megabytes * MB:
                    out.write(line)
    return partial.replace(path)
