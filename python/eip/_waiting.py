"""Waiting for a native call: by blocking, in asyncio, or in trio."""

import asyncio
import itertools
import logging
import os
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from . import _native

T = TypeVar("T")

_log = logging.getLogger("eip")
_is_blocking = ContextVar("eip_is_blocking", default=False)


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine of this package to its end on this thread, with no event loop."""
    token = _is_blocking.set(True)
    try:
        work.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        _is_blocking.reset(token)
    raise RuntimeError("a blocking call has awaited something of an event loop")


async def wait(call: "_native.Call[T]") -> T:
    """Starts a call, and gives its result. A cancel or a Ctrl-C cancels the call."""
    try:
        if _is_blocking.get():
            _block(call)
        elif loop := _asyncio_loop():
            await _inbox(loop).wait(loop, call)
        else:
            await _wait_in_trio(call)
    except BaseException:
        call.cancel()
        raise
    finally:
        for warning in _native.take_warnings():
            _log.warning("%s", warning)
    return call.result()


def _block(call: "_native.Call[Any]") -> None:
    bell = _native.Bell()
    call.start(bell, 0)
    os.read(bell.fileno(), 1)


async def _wait_in_trio(call: "_native.Call[Any]") -> None:
    import trio

    bell = _native.Bell()
    call.start(bell, 0)
    await trio.lowlevel.wait_readable(bell)


def _asyncio_loop() -> asyncio.AbstractEventLoop | None:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    return task.get_loop() if task else None


class _Inbox:
    """The calls of one event loop. They share a descriptor, however many they are."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._bell = _native.Bell()
        self._keys = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._bell.fileno(), self._answer)

    async def wait(self, loop: asyncio.AbstractEventLoop, call: "_native.Call[Any]") -> None:
        key = next(self._keys)
        self._waiting[key] = done = loop.create_future()
        try:
            call.start(self._bell, key)
            await done
        finally:
            del self._waiting[key]

    def _answer(self) -> None:
        os.read(self._bell.fileno(), 1)
        for key in self._bell.take():
            if (done := self._waiting.get(key)) and not done.done():
                done.set_result(None)


_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Inbox] = WeakKeyDictionary()


def _inbox(loop: asyncio.AbstractEventLoop) -> _Inbox:
    return _inboxes.get(loop) or _inboxes.setdefault(loop, _Inbox(loop))
