"""A workspace for Pydantic AI: `Agent(model, capabilities=[EipWorkspace("docker:IMAGE")])`."""

import atexit
import errno
import hashlib
import math
import os
import posixpath
import re
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import PurePosixPath
from typing import Any
from weakref import WeakSet

import anyio
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from typing_extensions import Unpack

from . import aio
from ._adapting import (
    MAX_OUTPUT_BYTES,
    Lease,
    Source,
    followed,
    makes_a_new_one,
    not_started,
    starting_in,
    text,
    told,
)
from ._blocking import Box
from ._errors import (
    CommandFailed,
    CommandTimeout,
    Error,
    FilesLost,
    InvalidInput,
    Unavailable,
    UnknownOutcome,
    Unsupported,
)
from ._options import Options, to_json
from ._results import Entry

__all__ = ["EipBackend", "EipWorkspace"]

_MADE_HERE = re.compile(r"pydantic-ai-[0-9a-f]{32}")
_MAX_LINKS = 40


class EipBackend:
    """One environment, which is entered at its first use.

    A `docker:IMAGE` or a spec with no `id` is made then, and lasts until `destroy`. Its `ref`
    finds it again, from any process. Any other target has the same `ref` every time.
    """

    _box: aio.Box | None = None

    def __init__(
        self, target: Source, *, ref: WorkspaceRef | None = None, **options: Unpack[Options]
    ) -> None:
        self._target, self._options = target, options
        self._lock = anyio.Lock()
        if ref is not None and not _can_name(ref, target, options):
            raise InvalidInput("this ref is not one of this target's")
        self._ref = ref if makes_a_new_one(target, options) else _fixed_ref(target, options)
        if ref is not None and (options.get("id") or makes_a_new_one(target, options)):
            self._options["create"] = False

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    def _options_with_id(self) -> Options:
        if self._ref and makes_a_new_one(self._target, self._options):
            return {**self._options, "id": self._ref.id}
        return self._options

    async def _enter(self) -> aio.Box:
        async with self._lock:
            if self._box is None:
                # The ref comes first, so that a cancel cannot lose what is being made.
                self._ref = self._ref or _ref(f"pydantic-ai-{uuid.uuid4().hex}")
                box = await Lease(self._target, self._options_with_id()).enter()
                if self._options_with_id().get("id"):
                    self._options["create"] = False
                self._box = starting_in(box, await _realpath(box, box.cwd))
                _entered.add(self)
            return self._box

    @asynccontextmanager
    async def _using(self) -> AsyncIterator[aio.Box]:
        try:
            box = self._box or await self._enter()
            try:
                yield box
            except (UnknownOutcome, CommandFailed):
                # If the environment is gone, then that is the news.
                await box.exists("/")
                raise
        except (Unavailable, FilesLost) as error:
            raise WorkspaceUnavailableError(str(error)) from error

    def _take_own_box(self) -> aio.Box | None:
        box, self._box = self._box, None
        return box if box and not isinstance(self._target, Box | aio.Box) else None

    async def aclose(self) -> None:
        """Lets go of the environment, whose detached commands go on. The next use enters again."""
        if box := self._take_own_box():
            await box.close(keep_commands=True)

    def __del__(self) -> None:
        # Pydantic AI drops a backend without a word. What is out of reach has no commands to keep.
        if box := self._take_own_box():
            with suppress(Error):
                Box(box).close(keep_commands=True)

    async def destroy(self) -> None:
        """Removes the environment, with all that is in it."""
        if isinstance(self._target, Box | aio.Box):
            raise Unsupported("a box that you have entered yourself is yours to destroy")
        if box := self._take_own_box():
            await box.destroy()
        elif self._ref:
            await aio.destroy(self._target, **self._options_with_id())

    async def working_dir(self) -> str:
        async with self._using() as box:
            return box.cwd

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("give a string with shell=True, or a list of arguments without it")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive number of seconds, or None")
        async with self._using() as box:
            try:
                done = await box.run(command, env=env, timeout=timeout, keep_last=MAX_OUTPUT_BYTES)
            except CommandTimeout as late:
                stdout, stderr = text(late.done.stdout), text(late.done.stderr)
                raise WorkspaceTimeoutError(str(late), stdout=stdout, stderr=stderr) from None
            except OSError as fault:
                code, complaint = not_started(fault)
                return CommandResult(exit_code=code, stdout="", stderr=complaint)
        if done.dropped_bytes:
            raise WorkspaceOutputLimitError(
                f"the command printed over {MAX_OUTPUT_BYTES} bytes; send its output to a file",
                limit=MAX_OUTPUT_BYTES,
            )
        return CommandResult(
            exit_code=done.exit_code,
            stdout=text(done.stdout),
            stderr=text(done.stderr) + told(done),
        )

    async def read_bytes(self, path: str) -> bytes:
        async with self._using() as box:
            return await box.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._using() as box:
            await box.write(path, data, parents=True)

    async def stat(self, path: str) -> FileEntry:
        async with self._using() as box:
            return _file_entry(await box.stat(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._using() as box:
            return [_file_entry(await followed(box, entry)) for entry in await box.list(path)]

    async def make_dir(self, path: str) -> None:
        async with self._using() as box:
            await box.mkdir(path)

    async def exists(self, path: str) -> bool:
        async with self._using() as box:
            return await box.exists(path)

    async def realpath(self, path: str) -> str:
        async with self._using() as box:
            return await _realpath(box, path)

    async def remove(self, path: str) -> None:
        async with self._using() as box:
            folder, name = posixpath.split(box.resolve(path))
            entry = PurePosixPath(await _realpath(box, folder), name)
            if PurePosixPath(box.cwd).is_relative_to(entry):
                raise ValueError(f"{path} holds the working directory, so it cannot be removed")
            await box.remove(path, recursive=True)

    async def move(self, src: str, dst: str) -> None:
        async with self._using() as box:
            await box.mkdir(posixpath.dirname(dst))
            try:
                await box.rename(src, dst, replace=True)
            except OSError as fault:
                if fault.errno != errno.EXDEV:
                    raise
                done = await box.run(["mv", "-f", "--", src, dst])
                if done.exit_code:
                    raise OSError(errno.EIO, text(done.stderr).strip(), src) from None


class EipWorkspace(AbstractCapability[Any]):
    """Gives each run an `EipBackend`. A run with a message history continues in the same place."""

    def __init__(self, target: Source, **options: Unpack[Options]) -> None:
        self._target, self._options = target, options

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> EipBackend | None:
        if ref is not None and not _can_name(ref, self._target, self._options):
            return None
        return EipBackend(self._target, ref=ref, **self._options)

    async def destroy(self, ref: WorkspaceRef) -> None:
        """Removes the environment that a run has used."""
        await EipBackend(self._target, ref=ref, **self._options).destroy()


_entered: WeakSet[EipBackend] = WeakSet()


@atexit.register
def _let_go() -> None:
    """It runs before the package closes all boxes, which would end their commands."""
    for backend in [*_entered]:
        backend.__del__()


def _ref(id: str) -> WorkspaceRef:
    return WorkspaceRef(provider="eip", id=id)


def _fixed_ref(target: Source, options: Options) -> WorkspaceRef:
    if isinstance(target, Box | aio.Box):
        return _ref(target.device_id)
    # A ref is saved with the messages, and a target's name may hold a secret.
    where = to_json([target, options.get("cwd")]).encode()
    return _ref(options.get("id") or hashlib.sha256(where).hexdigest()[:32])


def _can_name(ref: WorkspaceRef, target: Source, options: Options) -> bool:
    """A ref comes with a message history, so it must not lead to just any environment."""
    if makes_a_new_one(target, options):
        return ref.provider == "eip" and _MADE_HERE.fullmatch(ref.id) is not None
    return ref == _fixed_ref(target, options)


def _file_entry(entry: Entry) -> FileEntry:
    is_dir = entry.kind == "directory"
    return FileEntry(name=entry.name, path=entry.path, is_dir=is_dir, size=entry.size)


async def _realpath(box: aio.Box, path: str) -> str:
    resolved, rest, links = "/", posixpath.join(box.cwd, path).split("/"), 0
    while rest:
        step = posixpath.normpath(posixpath.join(resolved, rest.pop(0)))
        if step == resolved or not await _is_link(box, step):
            resolved = step
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        # The protocol has no call that reads a link.
        target = text((await box.run(["readlink", step])).check().stdout).removesuffix("\n")
        resolved = "/" if target.startswith("/") else resolved
        rest[:0] = target.split("/")
    return resolved


async def _is_link(box: aio.Box, path: str) -> bool:
    try:
        return (await box.stat(path, follow_links=False)).kind == "symlink"
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
