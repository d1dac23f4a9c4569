"""Runs requests for remote files side by side."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from threading import Event, Lock, Thread, current_thread

REQUESTS_IN_FLIGHT = 8

Job = Callable[[Event], object]
"""Gives up soon after the event is set."""


class Fetchers:
    """Threads that take jobs in order, and exist only while there are jobs.

    A `ThreadPoolExecutor` would keep the interpreter from exiting until all that was read ahead had arrived.
    """

    def __init__(self) -> None:
        self._jobs: deque[tuple[Job, Future[object]]] = deque()
        self._threads: list[Thread] = []
        self._working, self._lock, self._stop = 0, Lock(), Event()

    def submit(self, job: Job) -> Future[object]:
        """Queue a job."""
        future: Future[object] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if self._working < REQUESTS_IN_FLIGHT:
                self._working += 1
                thread = Thread(target=self._work, name="tokenloom-fetch", daemon=True)
                self._threads = [*filter(Thread.is_alive, self._threads), thread]
                thread.start()
        return future

    def close(self) -> None:
        """Drop the jobs that are left, and wait for the threads to end."""
        self._stop.set()
        for thread in self._threads:
            # The garbage collector may close an abandoned loop from any thread.
            if thread is not current_thread():
                thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._stop.is_set() or not self._jobs:
                    self._working -= 1
                    return
                job, future = self._jobs.popleft()
            try:
                future.set_result(job(self._stop))
            except BaseException as error:
                future.set_exception(error)


def fetch_together(jobs: list[Job]) -> None:
    """Run jobs side by side, and raise the first fault."""
    with closing(Fetchers()) as fetchers:
        for future in [fetchers.submit(job) for job in jobs]:
            future.result()
