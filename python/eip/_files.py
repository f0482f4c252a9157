"""The file calls of a box."""

import builtins
import errno
import json
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from . import _native
from ._errors import InvalidInput, about
from ._options import StrPath, to_json
from ._results import Entry, Found, Match, entry_of
from ._waiting import wait

T = TypeVar("T")

_PAGE = 1000


class Files:
    """A relative path starts at `cwd`. A fault is the `OSError` that a local file would give."""

    def __init__(self, place: _native.Place, cwd: str) -> None:
        self._place = place
        self.cwd = cwd

    def resolve(self, path: StrPath) -> str:
        """The absolute form of a path, without `.` and `..`. It follows no link."""
        if not os.fspath(path):
            raise InvalidInput("a path must not be empty")
        return "/" + posixpath.normpath(posixpath.join(self.cwd, path)).lstrip("/")

    async def _locate(self, path: StrPath) -> str:
        """Like `resolve`, but refuses a `..` or a last `/` that the kernel reads otherwise."""
        resolved, names = self.resolve(path), os.fspath(path).split("/")
        for at in (at for at, name in enumerate(names) if name == ".."):
            left = self.resolve("/".join(names[:at]) + "/" if at else ".")
            kind = (await self.stat(left, follow_links=False)).kind
            if kind == "symlink":
                raise InvalidInput(f"{left} is a link, so `..` is not its parent; spell that out")
            if kind != "directory":
                raise _fault(errno.ENOTDIR, left)
        if resolved != "/" and len(names) > 1 and names[-1] in ("", "."):
            with suppress(FileNotFoundError):
                if (await self.stat(resolved)).kind != "directory":
                    raise _fault(errno.ENOTDIR, resolved)
        return resolved

    async def _locate_file(self, path: StrPath) -> str:
        located = await self._locate(path)
        if os.fspath(path).endswith(("/", "/.")):
            raise _fault(errno.EISDIR, located)
        return located

    async def call(self, method: str, params: Mapping[str, Any] | None = None) -> Any:
        """Calls any method of the protocol, and gives its result."""
        return json.loads(await wait(self._place.request(method, to_json(params or {}))))

    async def _call_on(self, method: str, path: StrPath, **params: object) -> Any:
        path = await self._locate(path)
        with about(path):
            return await self.call(method, {"path": {"path": path}, **params})

    async def read(self, path: StrPath, *, max_bytes: int | None = None) -> bytes:
        """A whole file. One of over `max_bytes` is an `OSError` with the errno `EFBIG`."""
        path = await self._locate(path)
        with about(path):
            return await wait(self._place.read(path, max_bytes))

    async def write(self, path: StrPath, content: str | bytes, *, parents: bool = False) -> None:
        """Creates or changes a file as `>` would, but whole or not at all. Text becomes UTF-8."""
        path = await self._locate_file(path)
        content = as_bytes(content)
        try:
            with about(path):
                await wait(self._place.write(path, content))
        except FileNotFoundError:
            if not parents:
                raise
            await self.mkdir(posixpath.dirname(path))
            await self.write(path, content)

    async def stat(self, path: StrPath, *, follow_links: bool = True) -> Entry:
        found = await self._call_on("file.stat", path, follow_symlinks=follow_links)
        return entry_of(found["info"])

    async def exists(self, path: StrPath) -> bool:
        """It follows a link. A folder on the way that may not be entered is an error."""
        try:
            await self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def mkdir(self, path: StrPath, *, parents: bool = True, exist_ok: bool = True) -> None:
        await self._call_on("file.mkdir", path, parents=parents, exist_ok=exist_ok)

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Removes a file, a link or an empty folder, or with `recursive` a whole tree."""
        kind = (await self.stat(path, follow_links=False)).kind
        whole = (
            {"recursive": True, "max_entries": 2**63} if recursive and kind == "directory" else {}
        )
        await self._call_on("file.remove", path, expected_kind=kind, **whole)

    async def rename(self, source: StrPath, destination: StrPath, *, replace: bool = False) -> None:
        """With `replace`, what is at the destination goes, even if it is a whole tree."""
        source, destination = await self._locate(source), await self._locate(destination)
        paths = {"source": {"path": source}, "destination": {"path": destination}}
        with about(source, destination=destination):
            await self.call("file.move", {**paths, "replace": replace})

    async def copy(self, source: StrPath, destination: StrPath) -> None:
        """Copies a file within the environment, as `write` would write it."""
        source, destination = await self._locate(source), await self._locate_file(destination)
        with about(source, destination=destination):
            await wait(self._place.copy(source, destination))

    async def list(self, path: StrPath = ".", *, limit: int | None = None) -> Found[Entry]:
        """All that is in a folder, by name. A link is not followed."""
        path = await self._locate(path)
        params = {"path": {"path": path}, "include_hidden": True, "max_results": _PAGE}
        with about(path):
            return _found(await wait(self._place.list(to_json(params), limit)), _entry)

    async def find(
        self,
        glob: str,
        path: StrPath = ".",
        *,
        hidden: bool = True,
        git_ignore: bool = False,
        limit: int | None = None,
    ) -> Found[Entry]:
        """What matches below a folder: `*.py` looks at any depth, and `/*.py` in that one."""
        path = await self._locate(path)
        find = {"root": {"path": path}, "pattern": glob, "max_results": _PAGE}
        walk = {"include_hidden": hidden, "respect_git_ignore": git_ignore}
        params = {"find": find | walk, "all_git_rules": git_ignore}
        with about(path):
            return _found(await wait(self._place.find(to_json(params), limit)), _entry)

    async def grep(
        self,
        pattern: str,
        path: StrPath = ".",
        *,
        glob: str = "**/*",
        exclude: Iterable[str] = (),
        literal: bool = False,
        ignore_case: bool = False,
        hidden: bool = True,
        git_ignore: bool = False,
        limit: int | None = None,
    ) -> Found[Match]:
        """The lines that match, in a file or below a folder. The syntax is ripgrep's."""
        root = await self._locate(path)
        params = {
            "root": {"path": root},
            "query": pattern,
            "mode": "literal" if literal else "regex",
            "case_sensitive": not ignore_case,
            "include_pattern": glob,
            "exclude": globs_of(exclude),
            "include_hidden": hidden,
            "respect_git_ignore": git_ignore,
            "max_results": _PAGE,
        }

        def match(found: Any) -> Match:
            below, line = found
            is_cut = line["cut_before"] or line["cut_after"]
            return Match(
                posixpath.join(root, below) if below else root, line["number"], line["text"], is_cut
            )

        with about(root):
            return _found(await wait(self._place.grep(to_json(params), limit)), match)

    async def upload(
        self,
        source: StrPath,
        destination: StrPath,
        *,
        exclude: Iterable[str] = (),
        git_ignore: bool = False,
    ) -> builtins.list[str]:
        """Copies a file of this machine to `destination`, or what a folder holds into it.

        It gives a line for each entry of a folder that it had to leave out, such as a socket.
        """
        is_folder = stat.S_ISDIR(os.stat(source).st_mode)
        return await self._transfer(source, destination, True, is_folder, exclude, git_ignore)

    async def download(
        self,
        source: StrPath,
        destination: StrPath,
        *,
        exclude: Iterable[str] = (),
        git_ignore: bool = False,
    ) -> builtins.list[str]:
        """Like `upload`, the other way."""
        is_folder = (await self.stat(source)).kind == "directory"
        return await self._transfer(destination, source, False, is_folder, exclude, git_ignore)

    async def _transfer(
        self,
        here: StrPath,
        there: StrPath,
        is_upload: bool,
        is_folder: bool,
        exclude: Iterable[str],
        git_ignore: bool,
    ) -> builtins.list[str]:
        there = await (self._locate(there) if is_folder else self._locate_file(there))
        transfer = {
            "here": os.path.join(os.getcwd(), here),
            "there": there,
            "is_upload": is_upload,
            "is_folder": is_folder,
            "exclude": globs_of(exclude),
            "git_ignore": git_ignore,
        }
        with about(there if is_upload else os.fspath(here)):
            return await wait(self._place.transfer(to_json(transfer)))


def as_bytes(content: str | bytes) -> bytes:
    if isinstance(content, bytes):
        return content
    return content.encode() if isinstance(content, str) else memoryview(content).tobytes()


def globs_of(globs: Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else [*globs]


def _fault(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _entry(found: Any) -> Entry:
    return entry_of(found["info"])


def _found(answer: str, read: Callable[[Any], T]) -> Found[T]:
    items, has_more, skipped = json.loads(answer)
    found = Found(map(read, items))
    found.has_more, found.skipped = has_more, tuple(skipped)
    return found
