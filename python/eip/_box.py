"""An environment that has been entered."""

import errno
import json
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _native
from ._checkpoints import Checkpoints, FolderSync, sieve_of
from ._errors import CommandFailed, CommandTimeout, Unsupported, about, with_arguments
from ._files import Files, as_bytes
from ._interpreter import set_up
from ._options import Options, StrPath, Target, request, to_json
from ._process import Process, Shell
from ._results import Completed, Execution, execution_of, exit_fields
from ._tools import Tools
from ._waiting import wait

if TYPE_CHECKING:
    from typing_extensions import Unpack

Command = StrPath | Sequence[StrPath]
"""A script for the environment's shell, or a program and its arguments."""


class Tunnel:
    """A port on this machine's loopback that leads to one in the environment."""

    def __init__(self, tunnel: _native.Tunnel, place: _native.Place) -> None:
        self._tunnel, self._place = tunnel, place
        self.port = tunnel.port

    async def close(self) -> None:
        await wait(self._tunnel.close())

    async def __aenter__(self) -> "Tunnel":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Box(Files):
    """Commands and files in one environment. Any number of tasks and threads may share it."""

    def __init__(
        self, place: _native.Place, cwd: str, device_id: str, user: str | None = None
    ) -> None:
        super().__init__(place, cwd)
        self.device_id = device_id
        self.user = user

    def __repr__(self) -> str:
        return f"<eip box on {self.device_id} in {self.cwd}>"

    def as_user(self, user: str | int | None) -> "Box":
        """The same box, whose commands and file calls are those of a name, a uid or a `uid:gid`."""
        user = None if user is None else str(user)
        return Box(self._place.as_user(user), self.cwd, self.device_id, user)

    async def _plan(
        self,
        command: Command,
        cwd: StrPath | None,
        env: Mapping[str, str | None] | None,
        **more: object,
    ) -> tuple[str, str, str]:
        """The native plan, and the two paths that a failure to start may be about."""
        cwd = self.cwd if cwd is None else await self._locate(cwd)
        command = [command] if isinstance(command, os.PathLike) else command
        line = command if isinstance(command, str) else [os.fspath(word) for word in command]
        program = "sh" if isinstance(line, str) else "".join(line[:1])
        return to_json({"line": line, "cwd": cwd, "env": env or {}, **more}), program, cwd

    async def run(
        self,
        command: Command,
        *,
        input: str | bytes | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        merge_stderr: bool = False,
        keep_last: int | None = None,
        keep_descendants: bool = True,
    ) -> Completed:
        """Runs a command to its end. An exit code other than 0 is no exception: see `check`.

        With `keep_last`, only that many bytes of the end of each stream are fetched. What the
        command leaves behind, as with `server &`, runs until the box is closed, or without
        `keep_descendants` is killed.
        """
        place = self._place if user is None else self._place.as_user(str(user))
        more = {
            "merge_stderr": merge_stderr,
            "keep_last": keep_last,
            "keep_descendants": keep_descendants,
        }
        plan, program, cwd = await self._plan(command, cwd, env, timeout=timeout, **more)
        input = None if input is None else as_bytes(input)
        with about(program, cwd=cwd):
            (ending, stdout, stderr, dropped, is_open), told = await wait(place.run(plan, input))
        notices = tuple(map(with_arguments, told))
        done = Completed(
            *exit_fields(ending), stdout, stderr, dropped, is_still_open=is_open, notices=notices
        )
        if done.timed_out:
            raise CommandTimeout(
                f"the command was killed after {timeout} s"
                if timeout is not None
                else "the command was killed at the daemon's time limit",
                done,
            )
        is_cut_short = ending[4]
        if is_cut_short:
            raise CommandFailed(f"the command was {done.description}", done)
        if done.dropped_bytes and keep_last is None:
            raise CommandFailed(
                "the daemon had no room for all of the output; give keep_last", done
            )
        return done

    async def start(
        self,
        command: Command,
        *,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
        user: str | int | None = None,
        merge_stderr: bool = False,
        keep_descendants: bool = True,
    ) -> Process:
        """Starts a command, with `stdin` open for `write`, or on a terminal of (columns, rows)."""
        place = self._place if user is None else self._place.as_user(str(user))
        more = {
            "stdin": stdin,
            "terminal": terminal,
            "merge_stderr": merge_stderr,
            "keep_descendants": keep_descendants,
        }
        plan, program, cwd = await self._plan(command, cwd, env, timeout=timeout, **more)
        with about(program, cwd=cwd):
            return Process(await wait(place.start(plan)), place)

    async def notices(self) -> tuple[str, ...]:
        """What the gateway has blocked or failed to reach, each with what would allow it.

        Each is given once: here, or by the first `run` or tool call that ends after it.
        """
        return tuple(map(with_arguments, await wait(self._place.notices())))

    def shell(self, name: str = "main") -> Shell:
        """The lasting shell with this name. It starts with its first call."""
        self._refuse_another_user("a lasting shell")
        return Shell(self._place, name, self.cwd)

    async def execute(
        self,
        runtime: str,
        code: str,
        *,
        timeout: float | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Execution:
        """Executes code in `python`, `node` or a declared runtime, whose variables carry over.

        Code that fails or runs out of time is no exception: see `Execution.outcome`.
        """
        self._refuse_another_user("a runtime")
        request = {"runtime": runtime, "code": code, "cwd": self.cwd, "timeout": timeout}
        call = self._place.execute(to_json({**request, "settings": settings or {}}))
        return execution_of(json.loads(await wait(call)))

    async def tools(
        self,
        names: Iterable[str] | None = None,
        *,
        all: bool = False,
        desktop: bool = False,
        checkpoints: bool = False,
        checkpoint_exclude: Iterable[str] = (),
        yield_after: float | None = None,
        max_result_bytes: int | None = None,
    ) -> Tools:
        """The agent's tools: the standard ones, those that you name, or `all`.

        `desktop` adds the tool `computer`. `checkpoints` adds `diff` and `undo`, and saves one
        around each call that can write.
        """
        self._refuse_another_user("a tool")
        choice = {
            "names": None if names is None else [names] if isinstance(names, str) else [*names],
            "all": all,
            "desktop": desktop,
            "checkpoints": sieve_of(checkpoint_exclude) if checkpoints else None,
            "cwd": self.cwd,
            "yield_after": yield_after,
            "max_result_bytes": max_result_bytes,
        }
        return Tools(await wait(self._place.tools(to_json(choice))))

    def checkpoints(self, folder: StrPath = ".") -> Checkpoints:
        """The checkpoints of a folder: save it, see what has changed, and go back."""
        return Checkpoints(self._place, self.resolve(folder))

    def folder_sync(
        self,
        *,
        exclude: Iterable[str] = (),
        git_ignore: bool = False,
        max_file_bytes: int | None = None,
        delete: bool = False,
        force: bool = False,
        git: bool = False,
        dry_run: bool = False,
        any_folder: bool = False,
    ) -> FolderSync:
        """Prepares to sync a folder, either way. The options are those of `eip sync`."""
        flags = {"delete": delete, "force": force, "git": git, "dry_run": dry_run}
        sieve = sieve_of(exclude, git_ignore, max_file_bytes)
        return FolderSync(self, {"sieve": sieve, "any_folder": any_folder, **flags})

    async def screenshot(self, *, size: int = 2048, screen: str | None = None) -> bytes:
        """A JPEG of the desktop, whose longer side has at most `size` pixels (256 to 2048)."""
        params = {"max_dimension": size, "target_id": screen}
        return await wait(self._place.screenshot(to_json(params)))

    def _refuse_another_user(self, what: str) -> None:
        if self.user is not None:
            raise Unsupported(f"{what} runs only as the environment's own user")

    async def forward(self, port: int, *, local_port: int = 0) -> Tunnel:
        """Makes a port of the environment reachable here, at a free port unless you name one."""
        return Tunnel(await wait(self._place.forward(local_port, port)), self._place)

    @property
    def state(self) -> dict[str, Any] | None:
        """Which environment this is, as JSON to save for `enter`. Not every provider has one."""
        state: dict[str, Any] | None = json.loads(self._place.state())
        return state

    async def close(self, *, keep_commands: bool = False) -> None:
        """Ends its commands, and lets go. Only a `docker:IMAGE` with no id is removed.

        With `keep_commands`, those that are running go on, where the daemon outlives its host.
        """
        # In a fork, the box is the parent's to close.
        if self._place.is_ours():
            await wait(self._place.close(keep_commands))

    async def stop(self) -> None:
        """Closes the box, and stops the environment. It keeps its files for the next `enter`."""
        await wait(self._place.stop())

    async def destroy(self) -> None:
        """Closes the box, and removes the environment with all that is in it."""
        await wait(self._place.destroy())

    async def __aenter__(self) -> "Box":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Entering:
    """Await it, or use it in `async with`."""

    def __init__(self, target: Target, options: Options) -> None:
        self._request = request(target, options)
        self._cwd = None if target == "local" else options.get("cwd")

    async def __aenter__(self) -> Box:
        set_up()
        place = _native.Place(self._request)
        try:
            box = Box(place, *await wait(place.enter()))
            if self._cwd is not None:
                box.cwd = await box._locate(self._cwd)
                if (await box.stat(".")).kind != "directory":
                    raise NotADirectoryError(errno.ENOTDIR, "cwd is not a folder", box.cwd)
        except BaseException:
            await wait(place.close(False))
            raise
        self._box = box
        return box

    async def __aexit__(self, *_: object) -> None:
        await self._box.close()

    def __await__(self) -> Generator[Any, None, Box]:
        return self.__aenter__().__await__()


def enter(target: Target, **options: "Unpack[Options]") -> Entering:
    """Finds, creates or resumes an environment. `target` is what `eip --on` takes, or a spec."""
    return Entering(target, options)


async def destroy(target: Target, **options: "Unpack[Options]") -> None:
    """Removes a named environment, or one with an id, without entering it. It need not exist."""
    set_up()
    await wait(_native.Place(request(target, options)).destroy())
