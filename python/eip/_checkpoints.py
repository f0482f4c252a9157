"""Checkpoints of a folder, and syncing one."""

import builtins
import json
import os
from collections.abc import Iterable
from typing import Any

from . import _native
from ._changes import Checkpoint, Progress, Report, checkpoint_of, report_of, saved_of
from ._errors import Incomplete
from ._files import Files, globs_of
from ._options import StrPath, to_json
from ._waiting import wait

Which = Checkpoint | str | int
"""A checkpoint, its name or its id."""


class _Gauged:
    def __init__(self, place: _native.Place) -> None:
        self._place, self._gauge = place, _native.Gauge()

    @property
    def progress(self) -> Progress | None:
        """How far the latest call has got, for another task or thread to read."""
        latest = json.loads(self._gauge.read())
        return None if latest is None else Progress(**latest)


class Checkpoints(_Gauged):
    """The checkpoints of one folder. They are kept in the environment, and outlast the box."""

    def __init__(self, place: _native.Place, folder: str) -> None:
        super().__init__(place)
        self.folder = folder

    async def _step(self, step: str, **params: object) -> tuple[Any, bytes]:
        call = self._place.checkpoints(self.folder, to_json({step: params}), self._gauge)
        result, patch = await wait(call)
        return json.loads(result), patch

    async def create(
        self,
        name: str | None = None,
        *,
        note: str | None = None,
        replace: bool = False,
        exclude: Iterable[str] = (),
        git_ignore: bool = False,
        max_file_bytes: int | None = None,
        verify: bool = False,
        any_folder: bool = False,
    ) -> Checkpoint:
        """Saves all that is in the folder. One without a name goes when room is needed."""
        sieve = sieve_of(exclude, git_ignore, max_file_bytes)
        more = {"replace": replace, "verify": verify, "any_folder": any_folder}
        return saved_of((await self._step("create", name=name, note=note, sieve=sieve, **more))[0])

    async def list(self) -> builtins.list[Checkpoint]:
        """All of them, oldest first."""
        return [checkpoint_of(it) for it in (await self._step("list"))[0]]

    async def delete(self, *checkpoints: Which) -> None:
        """Deletes all of these, or none if one is unknown."""
        await self._step("delete", names=[_spell(it) for it in checkpoints])

    async def diff(
        self,
        since: Which,
        to: Which | None = None,
        *,
        paths: StrPath | Iterable[StrPath] | None = None,
        exclude: Iterable[str] = (),
        git: bool = False,
        patch: bool = False,
        verify: bool = False,
    ) -> Report:
        """What has changed from one checkpoint to a later one, or to the present."""
        ends = {"from": _spell(since), "to": None if to is None else _spell(to)}
        selection = _selection(paths, exclude, git)
        found = await self._step("diff", selection=selection, patch=patch, verify=verify, **ends)
        return _whole(report_of(*found), "shown")

    async def restore(
        self,
        checkpoint: Which,
        *,
        paths: StrPath | Iterable[StrPath] | None = None,
        exclude: Iterable[str] = (),
        git: bool = False,
        dry_run: bool = False,
        verify: bool = False,
    ) -> Report:
        """Saves the present as the report's `undo`, and makes the folder as it was."""
        more = {"selection": _selection(paths, exclude, git), "dry_run": dry_run, "verify": verify}
        done = await self._step("restore", checkpoint=_spell(checkpoint), **more)
        return _whole(report_of(*done), "restored")

    async def export(self, checkpoint: Which, file: StrPath) -> None:
        """Saves one as a new file on this machine."""
        await self._step("export", checkpoint=_spell(checkpoint), file=_here(file))

    async def import_(
        self, file: StrPath, name: str | None = None, *, any_folder: bool = False
    ) -> Checkpoint:
        """Adds an exported one. The folder stays as it is until you restore it."""
        added = await self._step("import", file=_here(file), name=name, any_folder=any_folder)
        return saved_of(added[0])

    async def fork(self, checkpoint: Which, into: "Checkpoints") -> Checkpoint:
        """Fills an empty or missing folder, in any box, and gives it the checkpoint too."""
        ends = self.folder, _spell(checkpoint), into._place, into.folder
        return saved_of(json.loads(await wait(self._place.fork(*ends, self._gauge))))


class SyncWatch:
    """A sync that keeps going, for as long as it is iterated. A conflict raises nothing here."""

    def __init__(self, syncing: _native.Syncing) -> None:
        self._syncing = syncing

    async def next(self) -> Report:
        """The first call syncs at once. A later one waits until there is something to report."""
        return report_of(json.loads(await wait(self._syncing.next())))

    def __aiter__(self) -> "SyncWatch":
        return self

    __anext__ = next


class FolderSync(_Gauged):
    """Makes one folder like another, sends only what differs, and loses no change."""

    def __init__(self, files: Files, options: dict[str, object]) -> None:
        super().__init__(files._place)
        self._files, self._options = files, options

    def _request(self, here: StrPath, there: StrPath, is_push: bool) -> str:
        ends = {"here": _here(here), "there": self._files.resolve(there), "is_push": is_push}
        return to_json({**self._options, **ends})

    async def _once(self, request: str) -> Report:
        done = await wait(self._place.sync(request, self._gauge))
        return _whole(report_of(json.loads(done)), "synced")

    async def push(self, source: StrPath, destination: StrPath) -> Report:
        """From a folder of this machine to one in the environment."""
        return await self._once(self._request(source, destination, True))

    async def pull(self, source: StrPath, destination: StrPath) -> Report:
        """From a folder in the environment to one of this machine."""
        return await self._once(self._request(destination, source, False))

    async def keep_pushing(self, source: StrPath, destination: StrPath) -> SyncWatch:
        """Like `push`, whenever the source changes."""
        request = self._request(source, destination, True)
        return SyncWatch(await wait(self._place.keep_syncing(request, self._gauge)))

    async def keep_pulling(self, source: StrPath, destination: StrPath) -> SyncWatch:
        """Like `pull`, whenever the source changes."""
        request = self._request(destination, source, False)
        return SyncWatch(await wait(self._place.keep_syncing(request, self._gauge)))


def sieve_of(
    exclude: Iterable[str], git_ignore: bool = False, max_file_bytes: int | None = None
) -> dict[str, object]:
    return {
        "exclude": globs_of(exclude),
        "respect_git_ignore": git_ignore,
        "max_file_bytes": max_file_bytes,
    }


def _selection(
    paths: StrPath | Iterable[StrPath] | None, exclude: Iterable[str], git: bool
) -> dict[str, object]:
    chosen = [paths] if isinstance(paths, str | os.PathLike) else paths
    names = [os.fspath(path) for path in chosen or ()]
    # On the wire, no path means all of them. An empty list must not come to that.
    globs = ["*"] if chosen is not None and not names else globs_of(exclude)
    return {"paths": names, "exclude": globs, "git": git}


def _spell(checkpoint: Which) -> str:
    return str(checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint)


def _here(path: StrPath) -> str:
    return os.path.join(os.getcwd(), path)


def _whole(report: Report, verb: str) -> Report:
    for path, reason in report.failed.items():
        others = f"; nor are {len(report.failed) - 1} more" if len(report.failed) > 1 else ""
        raise Incomplete(f"{path} is not {verb}: {reason}{others}", report)
    return report
