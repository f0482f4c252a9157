"""The package for asyncio and trio. Cancelling a task ends the command that it waits for.

async with eip.aio.enter("docker:python:3.13") as box:
    done = await box.run("uname -a")
"""

from ._box import Box, Tunnel, destroy, enter
from ._checkpoints import Checkpoints, FolderSync, SyncWatch
from ._process import Process, Shell, Stream
from ._tools import Tools

__all__ = [
    "Box",
    "Checkpoints",
    "FolderSync",
    "Process",
    "Shell",
    "Stream",
    "SyncWatch",
    "Tools",
    "Tunnel",
    "destroy",
    "enter",
]
