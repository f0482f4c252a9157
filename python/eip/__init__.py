"""Run commands and move files in a container, a sandbox or any other EIP environment.

    with eip.enter("docker:python:3.13") as box:
        box.write("a.sh", "echo hello")
        print(box.run("sh a.sh", timeout=20).stdout)

`eip.aio` has the same for asyncio and trio.
"""

from . import aio
from ._blocking import (
    Box,
    Checkpoints,
    FolderSync,
    Process,
    Shell,
    Stream,
    SyncWatch,
    Tools,
    Tunnel,
    destroy,
    enter,
)
from ._changes import Change, Checkpoint, Progress, Report
from ._errors import (
    CommandFailed,
    CommandTimeout,
    Error,
    FilesLost,
    Incomplete,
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
    "Change",
    "Checkpoint",
    "Checkpoints",
    "CommandFailed",
    "CommandTimeout",
    "Completed",
    "Entry",
    "Error",
    "Execution",
    "Exit",
    "FilesLost",
    "FolderSync",
    "Found",
    "Incomplete",
    "InvalidInput",
    "Match",
    "Options",
    "Picture",
    "Process",
    "Progress",
    "Reply",
    "Report",
    "Screen",
    "Shell",
    "ShellRun",
    "Stream",
    "SyncWatch",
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
