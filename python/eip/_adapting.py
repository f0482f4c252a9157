"""What the adapters for agent frameworks share."""

import atexit
import logging
import os
import uuid
from collections.abc import Mapping

from . import aio
from ._blocking import Box, destroy
from ._errors import Error, InvalidInput
from ._options import Options, StrPath, Target
from ._results import Completed, Entry

Source = Target | Box | aio.Box
"""A target to enter, or a box that stays its owner's to close."""

MAX_OUTPUT_BYTES = 10 << 20


class Lease:
    """A framework's use of a source. A spec with no id is made for this use, and goes with it."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source.aio if isinstance(source, Box) else source
        if isinstance(self._source, aio.Box) and options:
            raise InvalidInput(f"{min(options)} is for a target, and this box is entered already")
        self._options = options.copy()
        self._is_made = isinstance(source, Mapping) and makes_a_new_one(source, options)
        if self._is_made:
            self._options["id"] = f"eip-{uuid.uuid4().hex}"
        self._box: aio.Box | None = None

    async def enter(self) -> aio.Box:
        if isinstance(self._source, aio.Box):
            return self._source
        entering = aio.enter(self._source, **self._options)
        if self._is_made:
            _unfinished[self] = os.getpid()
        # After a cancel, the backend may still be making it. So a failure is cleared up at exit.
        self._box = await entering
        return self._box

    async def end(self) -> None:
        box, self._box = self._box, None
        if box and self._is_made:
            await box.destroy()
            del _unfinished[self]
        elif box:
            await box.close()

    def _clear_up(self) -> None:
        if isinstance(self._source, Mapping):
            destroy(self._source, **self._options)


_unfinished: dict[Lease, int] = {}


@atexit.register
def _clear_up() -> None:
    for lease, process in [*_unfinished.items()]:
        try:
            if process == os.getpid():
                lease._clear_up()
        except InvalidInput:
            # It was refused when it was entered, too.
            pass
        except Error as error:
            logging.getLogger("eip").warning("an environment may be left behind: %s", error)


def makes_a_new_one(source: Source, options: Options) -> bool:
    """Whether each entry gives another environment."""
    is_image = isinstance(source, str) and source.startswith("docker:")
    return (is_image or isinstance(source, Mapping)) and not options.get("id")


def container(**configuration: object) -> Target:
    """The spec of a container whose commands start where those of `docker exec` would."""
    given = {key: value for key, value in configuration.items() if value is not None}
    return {"provider_key": "docker", "configuration": {"working_directory": "image", **given}}


def starting_in(box: aio.Box, folder: StrPath) -> aio.Box:
    """The same box, with another `cwd`."""
    moved = box.as_user(box.user)
    moved.cwd = box.resolve(folder)
    return moved


async def followed(box: aio.Box, entry: Entry) -> Entry:
    """What a link leads to. One that leads nowhere, and any other entry, stands for itself."""
    try:
        return await box.stat(entry.path) if entry.kind == "symlink" else entry
    except OSError:
        return entry


def not_started(fault: OSError) -> tuple[int, str]:
    """The exit code and the complaint that a shell has for a program which cannot be started."""
    code = 127 if isinstance(fault, FileNotFoundError) else 126
    return code, f"{fault.filename}: {fault.strerror}\n"


def told(done: Completed) -> str:
    """What a gateway has blocked, as a tool's result has it, to follow what a model reads."""
    return "".join(f"\n[To the user: {notice}]" for notice in done.notices)


def text(output: bytes) -> str:
    return output.decode(errors="replace")
