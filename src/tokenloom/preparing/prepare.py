"""`prepare`: inputs to a stored corpus."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from tokenloom.checks import require_flags, require_int
from tokenloom.corpus.corpus import Corpus
from tokenloom.corpus.manifest import MANIFEST
from tokenloom.errors import InputError, TokenloomWarning
from tokenloom.preparing.assembly import assemble
from tokenloom.preparing.encoder import Encoder, Transform
from tokenloom.preparing.output import CannotWrite, Output
from tokenloom.preparing.planning import Reuse, plan_files, plan_iterable, weight
from tokenloom.preparing.reuse import Stock, carry_over
from tokenloom.preparing.running import SMALL_JOB_BYTES, run_plan
from tokenloom.preparing.work import Outcome, Unit, run_unit
from tokenloom.preparing.workers import Workers, available_cores
from tokenloom.progress import Progress, progress_bar
from tokenloom.records.protocol import Record
from tokenloom.records.text import Text
from tokenloom.sources import InputFile, find_files
from tokenloom.sources.files import is_url, local_file, reporting

MAX_WORKERS = 1024
_TEXT = Text()


def prepare(
    inputs: Any,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    record: Record = _TEXT,
    transform: Transform | None = None,
    metadata: Sequence[str] | Mapping[str, str] = (),
    workers: int | None = None,
    on_error: str = "raise",
    eos: int | str | None = None,
    bos: int | str | None = None,
    pad: int | str | None = None,
    parse_special: bool = False,
    progress: bool | None = None,
) -> Corpus:
    """Tokenize `inputs` into the folder `output`, and open the corpus.

    Work that is already there for the same bytes and settings is reused, so a call is cheap to repeat. A corpus that
    is replaced stays whole until the new one is. Several processes may make the same call: one does the work.

    Args:
        inputs: A path, folder, glob or URL, a list of them, or an iterable of strings or dicts.
        output: A new or empty folder, or one that `prepare` wrote.
        tokenizer: A hub name, a folder or `tokenizer.json`, a `tokenizers` or `transformers` object, "bytes", or a
            `Vocab`. `Tokens` records need none.
        record: How one input record becomes one document.
        transform: A function from a record to None, a record or a string, or several. It may run in other processes.
        metadata: The fields to keep in `corpus.metadata`, or a mapping from column to field. Dots reach nested ones.
        workers: How many processes to use. By default all cores, or just this process for a small job.
        on_error: "raise" stops at the first bad record; "skip" counts it in `corpus.skipped`.
        eos: The end token, by id or spelling, in place of the tokenizer's own.
        bos: Likewise the start token.
        pad: Likewise the padding token.
        parse_special: Whether a special token's spelling in a text becomes that token.
        progress: Whether to show a progress bar. By default it shows in a terminal or a notebook.
    """
    count = available_cores() if workers is None else require_int("workers", workers, 1, MAX_WORKERS)
    if progress is not None:
        require_flags(progress=progress)
    place = Output(output)
    files = find_files(inputs, exclude=place.root)
    with closing(Workers(count, preload=("tokenloom.preparing.work", "pyarrow"))) as pool:
        size = sum(map(weight, files or ()))
        if count > 1 and size >= 2 * SMALL_JOB_BYTES and not (place.root / MANIFEST).exists():
            pool.start(2)  # They import while this process loads the tokenizer.
        encoder = Encoder(
            tokenizer=tokenizer,
            record=record,
            transform=transform,
            metadata=metadata,
            on_error=on_error,
            eos=eos,
            bos=bos,
            pad=pad,
            parse_special=parse_special,
        )
        run = _Run(inputs, files, encoder, place, pool, insisted=workers is not None and workers > 1)
        if place.is_settled() and run.is_current(by_content=False):
            return Corpus.open(place.root)
        try:
            with place.claimed():
                if not (place.is_settled() and run.is_current(by_content=False)):
                    total = sum(file.size for file in files) if files else None
                    with progress_bar("Preparing", total, progress) as bar:
                        run.build(bar)
                return Corpus.open(place.root)
        except CannotWrite:
            if not run.is_current(by_content=True):
                raise
            return Corpus.open(place.root)


class _Run:
    """One call's inputs and settings. `settings` is None when nothing can be reused."""

    def __init__(
        self,
        inputs: Any,
        files: list[InputFile] | None,
        encoder: Encoder,
        output: Output,
        pool: Workers,
        insisted: bool,
    ) -> None:
        self._inputs, self._files, self._encoder, self._output = inputs, files, encoder, output
        self._pool, self._insisted = pool, insisted
        self._settings = None if files is None else encoder.digest()
        if files is not None and self._settings is None:
            warnings.warn(
                "The transform uses something that cannot be compared with an earlier run, such as an open file, a "
                "lock or eval. So every call prepares from the start.",
                TokenloomWarning,
                stacklevel=3,
            )

    def is_current(self, by_content: bool) -> bool:
        """Whether the stored corpus is whole and is what this call would make, judged by stamps or by content."""
        manifest = self._output.manifest()
        if not (manifest and self._files and self._settings) or manifest.preparation.get("settings") != self._settings:
            return False
        outcomes = [Outcome.from_json(parts, []) for _, parts in manifest.preparation["units"]]
        stored = [part.origin for outcome in outcomes for part in outcome.parts if part.last]
        if len(stored) != len(self._files) or not self._output.has(manifest.files()):
            return False
        pairs = zip(stored, self._files, strict=True)
        if by_content:
            stock = Stock(outcomes)
            return all(stock.origin(file)._replace(stamp=old.stamp) == old for old, file in pairs)
        return all((old.path, old.stamp) == (file.path, file.stamp) for old, file in pairs)

    def build(self, bar: Progress) -> None:
        """Do the work that is missing, and commit the corpus."""
        encoder, output = self._encoder, self._output
        if self._files is None:
            plan = plan_iterable(self._inputs, encoder.reading)
        else:
            stock = Stock(output.finished_work(self._settings) if self._settings else ())
            least_units = 4 * self._pool.count if self._insisted else 1
            plan = plan_files(self._files, encoder.reading, stock, self._pool.count, least_units)
        local = {file.path: file for file in self._files or () if not is_url(file.location)}

        def finished(outcome: Outcome) -> None:
            for path in {part.origin.path for part in outcome.parts} & local.keys():
                _require_unchanged(local[path])
            output.note(self._settings, outcome)

        job, small_job = partial(run_unit, encoder, output.root), 0 if self._insisted else SMALL_JOB_BYTES
        outcomes = run_plan(self._carried(plan, bar), job, self._pool, small_job, bar.advance, finished)
        output.commit(assemble(outcomes, encoder, output, self._settings))

    def _carried(self, plan: Iterable[Unit | Reuse], bar: Progress) -> Iterator[Unit | Outcome]:
        for step in plan:
            if isinstance(step, Reuse):
                bar.discount(sum(part.size for part in step.parts))
                yield carry_over(self._output.folder, self._encoder.contents, step.first, step.parts)
            else:
                yield step


def _require_unchanged(file: InputFile) -> None:
    """Tokens are filed under the hash taken before reading, so they must have come from those bytes."""
    with reporting(file.path):
        stamp = local_file(file.path, os.stat(file.location)).stamp
    if stamp != file.stamp:
        raise InputError("This file changed while it was being read. Run again once it is complete.", file.path)
