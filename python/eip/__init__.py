"""Run commands and move files in a container, a sandbox or any other EIP environment.

    with eip.enter("docker:python:3.13") as box:
        box.write("a.sh", "echo hello")
        print(box.run("sh a.sh", timeout=20).stdout)

`eip.aio` has the same for asyncio and trio.
"""

from . import aio
from ._blocking import Box, Process, Shell, Stream, Tools, Tunnel, destroy, enter
from ._errors import (
    CommandFailed,
    CommandTimeout,
    Error,
    FilesLost,
    InvalidInput,
    Unavailable,
    UnknownOutcome,
    UnknownUser,
    Unsupported,
)
from ._native import VERSION as __version__
from ._options import Options, Target
from ._results import (
    Completed,
    Entry,
    Execution,
    Exit,
    Found,
    Match,
    Picture,
    Reply,
    Screen,
    ShellRun,
)

__all__ = [
    "Box",
    "CommandFailed",
    "CommandTimeout",
    "Completed",
    "Entry",
    "Error",
    "Execution",
    "Exit",
    "FilesLost",
    "Found",
    "InvalidInput",
    "Match",
    "Options",
    "Picture",
    "Process",
    "Reply",
    "Screen",
    "Shell",
    "ShellRun",
    "Stream",
    "Target",
    "Tools",
    "Tunnel",
    "Unavailable",
    "UnknownOutcome",
    "UnknownUser",
    "Unsupported",
    "__version__",
    "aio",
    "destroy",
    "enter",
]
