"""Worker processes.

Each is a fresh interpreter that is sent a function by value. So the caller's script is never imported again and needs
no `__main__` guard, and nothing is forked while a tokenizer's threads run. A worker ends when its pipe closes.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any

from tokenloom.errors import TokenloomError
from tokenloom.preparing.sending import pack, unpack

Advance = Callable[[int], None]
Job = Callable[[Any, Advance], Any]
"""Takes a task, and a function by which to report progress."""

# The pipes move off the standard streams before anything can print. An interrupt is the parent's to handle.
_START = """
import gc, os, signal, sys
gc.disable()
signal.signal(signal.SIGINT, signal.SIG_IGN)
pipes = open(os.dup(0), "rb"), open(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = sys.argv[2:]
from tokenloom.preparing.workers import serve
serve(*pipes, sys.argv[1])
"""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
_ONE_THREAD["TOKENIZERS_PARALLELISM"] = "false"


def available_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Relay:
    """Takes the warnings of workers from any thread."""

    def __init__(self) -> None:
        self._warnings: SimpleQueue[tuple[str, type[Warning]]] = SimpleQueue()
        self._warned: set[tuple[str, type[Warning]]] = set()

    def relay_warnings(self) -> None:
        """Issue in this thread, once each, what the workers have warned of."""
        while not self._warnings.empty():
            if (warning := self._warnings.get()) not in self._warned:
                self._warned.add(warning)
                warnings.warn(*warning, stacklevel=2)


class Workers(Relay):
    """Up to `count` processes that run one job on many tasks. Each imports the `preload` modules as it starts."""

    remote = False

    def __init__(self, count: int, preload: Sequence[str]) -> None:
        super().__init__()
        self.count, self._preload = count, ",".join(preload)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []
        self._tasks: SimpleQueue[tuple[Any, Future[Any]] | None] = SimpleQueue()

    def start(self, count: int) -> None:
        """Have `count` processes running. They start by themselves when tasks come; this lets them start sooner."""
        command = [sys.executable, "-P", "-c", _START, self._preload, *map(str, sys.path)]
        while len(self._processes) < min(count, self.count):
            pipe = subprocess.PIPE
            self._processes.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=_ONE_THREAD | os.environ))

    def assign(self, job: Job, advance: Advance) -> None:
        """Set the job, before any task. Raises ConfigError if it cannot be sent to another process."""
        self._job, self._advance = pack(job), advance

    def submit(self, task: Any) -> Future[Any]:
        """Queue a task for the next free worker."""
        future: Future[Any] = Future()
        self._tasks.put((task, future))
        if (index := len(self._threads)) < self.count:
            self.start(index + 1)
            self._threads.append(threading.Thread(target=self._attend, args=[self._processes[index]], daemon=True))
            self._threads[index].start()
        return future

    def close(self) -> None:
        """End the workers, whatever they are doing. Another job would get new ones."""
        for process in self._processes:
            process.kill()
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()
        for process in self._processes:
            with suppress(OSError), process:
                pass
            process.wait()
        self._processes, self._threads, self._tasks = [], [], SimpleQueue()

    def _attend(self, process: subprocess.Popen[bytes]) -> None:
        job: bytes | None = self._job
        while item := self._tasks.get():
            task, future = item
            try:
                future.set_result(self._exchange(process, job, pack(task)))
            except BaseException as error:
                future.set_exception(error)
            else:
                job = None

    def _exchange(self, process: subprocess.Popen[bytes], job: bytes | None, task: bytes) -> Any:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            _send(process.stdin, (job, task))
            while (message := pickle.load(process.stdout))[0] in ("progress", "warning"):
                (self._advance if message[0] == "progress" else self._warnings.put)(message[1])
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
            end = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise TokenloomError(
                f"A worker process {end}. It may have run out of memory, or a transform may have crashed it. "
                "Finished work is kept: run again, with fewer workers if memory is short."
            ) from None
        if message[0] == "error":
            raise pickle.loads(message[1])
        return message[1]


def serve(requests: IO[bytes], replies: IO[bytes], preload: str) -> None:
    """The whole life of a worker."""
    inbox: SimpleQueue[tuple[bytes | None, bytes]] = SimpleQueue()
    sending = threading.Lock()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:
            os._exit(0)

    def reply(kind: str, value: Any) -> None:
        with sending, suppress(BrokenPipeError):
            _send(replies, (kind, value))

    def relay(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        reply("warning", portable_warning(message, category))

    threading.Thread(target=listen, daemon=True).start()
    warnings.showwarning = relay
    for module in preload.split(","):
        import_module(module)
    gc.freeze()  # What the imports made is never garbage.
    gc.enable()
    while True:
        packed_job, task = inbox.get()
        try:
            if packed_job is not None:
                job = unpack(packed_job)
            answer = "result", job(unpack(task), lambda amount: reply("progress", amount))
        except Exception as error:
            answer = "error", portable_error(error)
        sys.stdout.flush()
        reply(*answer)


def _send(pipe: IO[bytes], message: tuple[Any, Any]) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def portable_warning(message: Warning | str, category: type[Warning]) -> tuple[str, type[Warning]]:
    """A warning's text, and the nearest category that the caller is sure to have."""
    return str(message), next(kind for kind in category.__mro__ if kind.__module__ in ("builtins", "tokenloom.errors"))


def portable_error(error: Exception) -> bytes:
    """An exception, pickled so that it can be raised in the caller."""
    trace = "".join(traceback.format_exception(error))
    if not isinstance(error, TokenloomError):
        error.add_note(f"In a worker process:\n{trace}")
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        return pickle.dumps(RuntimeError(trace))
    return data
