"""What can go wrong. A fault of a file or a program is one of Python's own `OSError`s."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._changes import Report
    from ._results import Completed


class Error(Exception):
    """The base of this package's exceptions."""

    code: str | None = None
    """The protocol's or the provider's stable name for the cause, where there is one."""


class InvalidInput(Error, ValueError):
    """An argument, a spec or a state is wrong."""


class UnknownUser(InvalidInput):
    """The environment has no such user or group."""


class Unsupported(Error):
    """This target, or its daemon, cannot do that."""


class Unavailable(Error):
    """The environment cannot be reached, or is gone. Nothing was changed."""


class FilesLost(Error):
    """The environment was gone, and has been made anew without its files. The box works again."""


class UnknownOutcome(Error):
    """The call may or may not have taken effect. Look before you repeat it."""


class CommandFailed(Error):
    """A command did not end well. `done` has what it printed."""

    def __init__(self, message: str, done: "Completed") -> None:
        super().__init__(message)
        self.done = done

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.done)


class CommandTimeout(CommandFailed, TimeoutError):
    """A command ran out of time, and has been killed with all that it started."""


class Incomplete(Error):
    """A restore, a sync or a patch lacks some paths. The rest is done, and `report` has both."""

    def __init__(self, message: str, report: "Report") -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)


_ERRNO = {
    "already_exists": errno.EEXIST,
    "busy": errno.EBUSY,
    "crosses_devices": errno.EXDEV,
    "directory_not_empty": errno.ENOTEMPTY,
    "is_a_directory": errno.EISDIR,
    "name_too_long": errno.ENAMETOOLONG,
    "no_space": errno.ENOSPC,
    "not_a_directory": errno.ENOTDIR,
    "not_a_regular_file": errno.EINVAL,
    "not_found": errno.ENOENT,
    "permission_denied": errno.EACCES,
    "read_only_filesystem": errno.EROFS,
    "too_large": errno.EFBIG,
    "too_many_links": errno.ELOOP,
}
_FLAG = re.compile(
    r"(?<![\w-])--(allow-(?:host|read|write|plaintext)|egress-(?:log|record-only)|entrypoint|hide"
    r"|mount|no-network|resolve|sandbox|secret|trust)\b"
)


def with_arguments(message: str) -> str:
    """Providers and gateways name the flags of the `eip` command, which are arguments here."""
    return _FLAG.sub(lambda flag: flag[1].replace("-", "_"), message)


def make(kind: str, code: str | None, message: str, field: str | None) -> Exception:
    """The exception for a failure of the native module."""
    if kind == "OSError":
        fault = OSError(_ERRNO.get(code or "", errno.EIO), message)
        fault.__dict__["field"] = field
        return fault
    if code is not None and code.startswith("provider_"):
        message = with_arguments(message).replace("--token-file", "token").replace("--on ", "")
    error: Error = globals()[kind](message)
    error.code = code
    return error


@contextmanager
def about(path: str, **others: str) -> Iterator[None]:
    """Gives an `OSError` its `filename`: `path`, or the one of `others` that the daemon blames."""
    try:
        yield
    except OSError as fault:
        fault.filename = others.get(getattr(fault, "field", None) or "", path)
        if fault.strerror:
            fault.strerror = fault.strerror.removeprefix(f"{fault.filename}: ")
        raise
