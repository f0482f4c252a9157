"""The blocking face. Each method is that of `eip.aio`, run to its end on the caller's thread."""

from collections.abc import Callable, Coroutine, Iterator
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from . import aio
from ._changes import Checkpoint, Progress, Report
from ._checkpoints import Which
from ._options import Options, StrPath, Target
from ._waiting import block_on

if TYPE_CHECKING:
    from typing_extensions import Unpack

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")


class Face(Generic[A]):
    def __init__(self, inner: A) -> None:
        self.aio = inner
        """The same thing, with methods to await."""


def _giving(
    face: Callable[[A], R], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, A]]
) -> Callable[Concatenate[Any, P], R]:
    @wraps(method)
    def blocking(self: Face[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return face(block_on(method(self.aio, *args, **kwargs)))

    return blocking


def _making(
    face: Callable[[A], R], method: Callable[Concatenate[Any, P], A]
) -> Callable[Concatenate[Any, P], R]:
    @wraps(method)
    def make(self: Face[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return face(method(self.aio, *args, **kwargs))

    return make


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    return _giving(lambda result: result, method)


class Stream(Face[aio.Stream]):
    __doc__ = aio.Stream.__doc__

    read = _blocking(aio.Stream.read)
    read_some = _blocking(aio.Stream.read_some)
    readline = _blocking(aio.Stream.readline)

    @property
    def dropped_bytes(self) -> int:
        return self.aio.dropped_bytes

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")


class Process(Face[aio.Process]):
    __doc__ = aio.Process.__doc__

    write = _blocking(aio.Process.write)
    close_stdin = _blocking(aio.Process.close_stdin)
    wait = _blocking(aio.Process.wait)
    poll = _blocking(aio.Process.poll)
    interrupt = _blocking(aio.Process.interrupt)
    terminate = _blocking(aio.Process.terminate)
    kill = _blocking(aio.Process.kill)
    resize = _blocking(aio.Process.resize)
    screen = _blocking(aio.Process.screen)

    @cached_property
    def stdout(self) -> Stream:
        return Stream(self.aio.stdout)

    @cached_property
    def stderr(self) -> Stream:
        return Stream(self.aio.stderr)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        block_on(self.aio.__aexit__())


class Shell(Face[aio.Shell]):
    __doc__ = aio.Shell.__doc__

    run = _blocking(aio.Shell.run)
    close = _blocking(aio.Shell.close)


class Tools(Face[aio.Tools]):
    __doc__ = aio.Tools.__doc__

    call = _blocking(aio.Tools.call)

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return self.aio.schemas

    @property
    def instructions(self) -> str:
        return self.aio.instructions


class Tunnel(Face[aio.Tunnel]):
    __doc__ = aio.Tunnel.__doc__

    close = _blocking(aio.Tunnel.close)

    @property
    def port(self) -> int:
        return self.aio.port

    def __enter__(self) -> "Tunnel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Checkpoints(Face[aio.Checkpoints]):
    __doc__ = aio.Checkpoints.__doc__

    create = _blocking(aio.Checkpoints.create)
    list = _blocking(aio.Checkpoints.list)
    delete = _blocking(aio.Checkpoints.delete)
    diff = _blocking(aio.Checkpoints.diff)
    restore = _blocking(aio.Checkpoints.restore)
    export = _blocking(aio.Checkpoints.export)
    import_ = _blocking(aio.Checkpoints.import_)

    def fork(self, checkpoint: Which, into: "Checkpoints") -> Checkpoint:
        """Fills an empty or missing folder, in any box, and gives it the checkpoint too."""
        return block_on(self.aio.fork(checkpoint, into.aio))

    @property
    def progress(self) -> Progress | None:
        return self.aio.progress


class SyncWatch(Face[aio.SyncWatch]):
    __doc__ = aio.SyncWatch.__doc__

    next = _blocking(aio.SyncWatch.next)

    def __iter__(self) -> Iterator[Report]:
        while True:
            yield self.next()


class FolderSync(Face[aio.FolderSync]):
    __doc__ = aio.FolderSync.__doc__

    push = _blocking(aio.FolderSync.push)
    pull = _blocking(aio.FolderSync.pull)
    keep_pushing = _giving(SyncWatch, aio.FolderSync.keep_pushing)
    keep_pulling = _giving(SyncWatch, aio.FolderSync.keep_pulling)

    @property
    def progress(self) -> Progress | None:
        return self.aio.progress


class Box(Face[aio.Box]):
    __doc__ = aio.Box.__doc__

    run = _blocking(aio.Box.run)
    start = _giving(Process, aio.Box.start)
    notices = _blocking(aio.Box.notices)
    execute = _blocking(aio.Box.execute)
    tools = _giving(Tools, aio.Box.tools)
    forward = _giving(Tunnel, aio.Box.forward)
    checkpoints = _making(Checkpoints, aio.Box.checkpoints)
    folder_sync = _making(FolderSync, aio.Box.folder_sync)
    screenshot = _blocking(aio.Box.screenshot)
    call = _blocking(aio.Box.call)

    read = _blocking(aio.Box.read)
    write = _blocking(aio.Box.write)
    stat = _blocking(aio.Box.stat)
    exists = _blocking(aio.Box.exists)
    mkdir = _blocking(aio.Box.mkdir)
    remove = _blocking(aio.Box.remove)
    rename = _blocking(aio.Box.rename)
    copy = _blocking(aio.Box.copy)
    list = _blocking(aio.Box.list)
    find = _blocking(aio.Box.find)
    grep = _blocking(aio.Box.grep)
    upload = _blocking(aio.Box.upload)
    download = _blocking(aio.Box.download)

    close = _blocking(aio.Box.close)
    stop = _blocking(aio.Box.stop)
    destroy = _blocking(aio.Box.destroy)

    @property
    def cwd(self) -> str:
        return self.aio.cwd

    @property
    def device_id(self) -> str:
        return self.aio.device_id

    @property
    def state(self) -> dict[str, Any] | None:
        """Which environment this is, as JSON to save for `enter`. Not every provider has one."""
        return self.aio.state

    def resolve(self, path: StrPath) -> str:
        """The absolute form of a path, without `.` and `..`. It follows no link."""
        return self.aio.resolve(path)

    def as_user(self, user: str | int | None) -> "Box":
        """The same box, whose commands and file calls are those of a name, a uid or a `uid:gid`."""
        return Box(self.aio.as_user(user))

    def shell(self, name: str = "main") -> Shell:
        """The lasting shell with this name. It starts with its first call."""
        return Shell(self.aio.shell(name))

    def __repr__(self) -> str:
        return repr(self.aio)

    def __enter__(self) -> "Box":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def enter(target: Target, **options: "Unpack[Options]") -> Box:
    """Finds, creates or resumes an environment. `target` is what `eip --on` takes, or a spec."""
    return Box(block_on(aio.enter(target, **options).__aenter__()))


def destroy(target: Target, **options: "Unpack[Options]") -> None:
    """Removes a named environment, or one with an id, without entering it. It need not exist."""
    block_on(aio.destroy(target, **options))
