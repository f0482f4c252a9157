"""What calls give back."""

import base64
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeVar

from ._errors import CommandFailed

T = TypeVar("T")


@dataclass(frozen=True)
class Exit:
    """How a command ended."""

    exit_code: int
    """As a shell reports it: 128 and the signal's number, if a signal ended the command."""
    signal: int | None
    timed_out: bool
    out_of_memory: bool
    description: str
    """For a person, as in "exit code 1" or "killed at the memory limit of 64 MiB"."""


@dataclass(frozen=True)
class Completed(Exit):
    """A command that has ended, and what it printed."""

    stdout: bytes
    stderr: bytes
    dropped_bytes: int
    """How much of the start of its output the two lack. It is 0 unless you gave `keep_last`."""
    is_still_open: bool = field(default=False, kw_only=True)
    """Something that it left running still holds its stdout or stderr, and may print more."""
    notices: tuple[str, ...] = field(default=(), kw_only=True)
    """What `Box.notices` gave as it ended: the connections that were blocked, or failed."""

    def check(self) -> "Completed":
        """Raises `CommandFailed` unless the exit code is 0."""
        if self.exit_code == 0:
            return self
        last_words = (self.stderr or self.stdout)[-1000:].decode(errors="replace").strip()
        failure = f"{self.description}: {last_words}".removesuffix(": ")
        raise CommandFailed("\n".join([failure, *self.notices]), self)


def exit_fields(ending: tuple[Any, ...]) -> tuple[int, int | None, bool, bool, str]:
    """The fields of an `Exit`, from the native module's account."""
    code, signal, timed_out, out_of_memory, _, description = ending
    if code is None:
        # With no signal to tell of, it was the daemon that killed it.
        code = 128 + (signal or 9)
    return code, signal, timed_out, out_of_memory, description


@dataclass(frozen=True)
class ShellRun(Completed):
    """One call of a lasting shell. Its `dropped_bytes` are what the daemon had no room for."""

    cwd: str | None
    """The shell's directory, unless it has ended."""
    state_lost: bool
    """The shell ended during this call or before it, and its variables and directory are gone."""


@dataclass(frozen=True)
class Entry:
    """A file, a folder or a link."""

    path: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int | None
    modified: datetime | None
    executable: bool | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def moment_of(stamp: str) -> datetime:
    # Before 3.11, Python takes neither a `Z` nor nanoseconds.
    whole, _, fraction = stamp.removesuffix("Z").partition(".")
    return datetime.fromisoformat(f"{whole}.{fraction[:6]:0<6}+00:00")


def entry_of(info: dict[str, Any]) -> Entry:
    modified = moment_of(stamp) if (stamp := info.get("modified_at")) else None
    path = info["path"]["path"]
    return Entry(path, info["kind"], info.get("size_bytes"), modified, info.get("executable"))


@dataclass(frozen=True)
class Match:
    """A line that `grep` has found."""

    path: str
    line_number: int
    text: str
    is_cut: bool
    """The line is long, and `text` is the part around the match."""


class Found(list[T]):
    """The results of a listing or a search."""

    has_more = False
    """There are more results than `limit`."""
    skipped: tuple[str, ...] = ()
    """Sentences on what was passed over, such as binary files or folders that cannot be read."""


@dataclass(frozen=True)
class Screen:
    """What a terminal shows. Rows and columns count from 0."""

    lines: list[str]
    cursor_row: int
    cursor_column: int


@dataclass(frozen=True)
class Picture:
    media_type: str
    data: bytes


@dataclass(frozen=True)
class Reply:
    """What to show the model that called a tool."""

    text: str
    is_error: bool
    exit_code: int | None
    job: int | None
    picture: Picture | None
    more_pictures: tuple[Picture, ...] = ()
    """The figures after the first, if `execute` has drawn several."""


@dataclass(frozen=True)
class Execution:
    """What some code has done in a runtime."""

    outcome: Literal["success", "failed", "timeout", "canceled"]
    value: str | None
    """The value of a last expression, as the runtime shows it."""
    stdout: str
    stderr: str
    error: str | None
    output: dict[str, Any]
    pictures: list[Picture]
    state_lost: bool
    """The variables of earlier executions are gone."""
    notes: list[str]
    """Sentences on what was cut or lost."""


def execution_of(fields: dict[str, Any]) -> Execution:
    fields["pictures"] = [
        Picture(picture["media_type"], base64.b64decode(picture["data"]))
        for picture in fields["pictures"]
    ]
    return Execution(**fields)
