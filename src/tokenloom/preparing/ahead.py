"""Runs an iterator ahead of its consumer, on a thread that lives only while there is work for it."""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Generic, NamedTuple, TypeVar

_T = TypeVar("_T")


class _Reader(threading.Thread):
    """Its last act is to queue itself, so that a consumer never waits for a thread that has stopped."""


class _End(NamedTuple):
    error: BaseException | None


class Ahead(Generic[_T]):
    """The same items, of which up to `budget` by `weight` are made early. A failure is raised in its turn."""

    def __init__(self, items: Iterator[_T], weight: Callable[[_T], int], budget: int) -> None:
        self._items, self._weight, self._budget = items, weight, budget
        self._ready: SimpleQueue[_T | _Reader | _End] = SimpleQueue()
        self._thread: _Reader | None = None
        # Each count has one writer, so there is no lock that `rest` could meet when the garbage collector calls it.
        self._made = self._taken = 0
        self._resting = self._all_made = self._all_taken = False

    def __iter__(self) -> Iterator[_T]:
        return self

    def __next__(self) -> _T:
        while not self._all_taken:
            self._wake()
            item = self._ready.get()
            if isinstance(item, _Reader):
                item.join()
            elif isinstance(item, _End):
                self._all_taken = True
                self.rest()
                if item.error is not None:
                    raise item.error
            else:
                self._taken += self._weight(item)
                self._wake()
                return item
        raise StopIteration

    def rest(self) -> None:
        """Stop the thread after the item that it is making. Nothing is lost, and the next item asked for wakes it."""
        self._resting = True
        if self._thread is not None and not isinstance(threading.current_thread(), _Reader):
            self._thread.join()

    def _has_work(self) -> bool:
        return not self._all_made and self._made - self._taken < self._budget

    def _wake(self) -> None:
        self._resting = False
        if not (self._thread and self._thread.is_alive()) and self._has_work():
            thread = _Reader(target=self._make, name="tokenloom-stream", daemon=False)
            thread.start()
            self._thread = thread

    def _make(self) -> None:
        try:
            while True:
                item = next(self._items)
                self._made += self._weight(item)
                self._ready.put(item)
                if self._resting or not self._has_work() or not threading.main_thread().is_alive():
                    break
        except BaseException as error:
            self._all_made = True
            self._ready.put(_End(None if isinstance(error, StopIteration) else error))
        thread = threading.current_thread()
        assert isinstance(thread, _Reader)
        self._ready.put(thread)
