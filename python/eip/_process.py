"""Commands that go on while the caller does."""

import errno
import json
from collections.abc import AsyncIterator
from functools import cached_property

from . import _native
from ._errors import CommandTimeout, with_arguments
from ._files import as_bytes
from ._options import to_json
from ._results import Exit, Screen, ShellRun, exit_fields
from ._waiting import wait


class Stream:
    """A command's stdout or stderr, from its first byte. Iterating gives its lines."""

    def __init__(self, stream: _native.Stream, place: _native.Place) -> None:
        self._stream = stream
        self._place = place
        self._held = bytearray()
        self.dropped_bytes = 0
        """How much was passed over, because the daemon keeps only the newest of a flood."""

    async def _fetch(self) -> bool:
        await wait(self._stream.fetch())
        more, self.dropped_bytes = self._stream.take()
        self._held += more
        return bool(more)

    def _take(self, count: int) -> bytes:
        taken = bytes(self._held[:count])
        del self._held[:count]
        return taken

    async def read(self) -> bytes:
        """All the rest, once the stream has ended."""
        while await self._fetch():
            pass
        return self._take(len(self._held))

    async def read_some(self) -> bytes:
        """What comes next, as soon as there is any. It is empty at the end."""
        if not self._held:
            await self._fetch()
        return self._take(len(self._held))

    async def readline(self) -> bytes:
        """The next line, with its newline. It is empty at the end."""
        searched = 0
        while (end := self._held.find(b"\n", searched)) < 0:
            searched = len(self._held)
            if not await self._fetch():
                return self._take(searched)
        return self._take(end + 1)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while line := await self.readline():
            yield line


class Process:
    """A started command. It runs until it ends, is killed, or its box is closed.

    As a context manager, it is killed at the end of the block.
    """

    def __init__(self, process: _native.Process, place: _native.Place) -> None:
        self._process = process
        # The box closes once nothing holds this.
        self._place = place

    @cached_property
    def stdout(self) -> Stream:
        return Stream(self._process.stdout(), self._place)

    @cached_property
    def stderr(self) -> Stream:
        return Stream(self._process.stderr(), self._place)

    async def write(self, data: str | bytes) -> None:
        """Sends bytes to stdin, or types them on the terminal."""
        if not await wait(self._process.write(as_bytes(data))):
            raise BrokenPipeError(errno.EPIPE, "the command no longer reads its input")

    async def close_stdin(self) -> None:
        await wait(self._process.write(None))

    async def wait(self, timeout: float | None = None) -> Exit:
        """Waits until its first process has ended. A `TimeoutError` leaves it running."""
        if ending := await wait(self._process.wait(timeout)):
            return Exit(*exit_fields(ending))
        raise TimeoutError(f"the command is still running after {timeout} s")

    async def poll(self) -> Exit | None:
        """How it ended, or None while it runs."""
        ending = await wait(self._process.wait(0))
        return Exit(*exit_fields(ending)) if ending else None

    async def interrupt(self) -> None:
        """Sends SIGINT to its process group."""
        await wait(self._process.signal(True))

    async def terminate(self) -> None:
        """Sends SIGTERM to its process group."""
        await wait(self._process.signal(False))

    async def kill(self) -> Exit:
        """Kills it with all that it started, and waits for that."""
        return Exit(*exit_fields(await wait(self._process.kill())))

    async def resize(self, columns: int, rows: int) -> None:
        await wait(self._process.resize(columns, rows))

    async def screen(self, quiet: float = 0.1) -> Screen:
        """What its terminal shows, once it has printed nothing for `quiet` seconds."""
        shown = json.loads(await wait(self._process.screen(quiet)))
        return Screen(shown["lines"], shown["cursor_row"], shown["cursor_column"])

    async def __aenter__(self) -> "Process":
        return self

    async def __aexit__(self, *_: object) -> None:
        await wait(self._process.end())


class Shell:
    """A shell whose directory, variables and functions carry over from call to call."""

    def __init__(self, place: _native.Place, name: str, cwd: str) -> None:
        self._place, self._name, self._cwd = place, name, cwd
        self._session: str | None = None

    async def run(self, script: str, *, timeout: float | None = None) -> ShellRun:
        """Runs a script. A timeout or a cancel ends it, and spares the shell where that can be."""
        (ending, stdout, stderr, dropped), blocked = await wait(
            self._place.run_in_shell(self._name, self._cwd, script, timeout)
        )
        code, timed_out, state_lost, cwd, session = ending
        state_lost |= self._session not in (None, session)
        self._session = session
        told = (
            "timed out"
            if timed_out
            else "the shell was killed"
            if code is None
            else f"exit code {code}"
        )
        ended = exit_fields((code, None, timed_out, False, False, told))
        notices = tuple(map(with_arguments, blocked))
        done = ShellRun(*ended, stdout, stderr, dropped, cwd, state_lost, notices=notices)
        if timed_out:
            raise CommandTimeout(f"the script was ended after {timeout} s", done)
        return done

    async def close(self) -> None:
        """Ends the shell, and all that it started. The next call starts another."""
        await wait(self._place.request("x.shell.close", to_json({"name": self._name})))
