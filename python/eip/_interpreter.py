"""Ties the native module to this installation, to `fork`, and to the interpreter's exit."""

import atexit
import os
from functools import cache
from pathlib import Path

from . import _native
from ._errors import Error
from ._waiting import block_on, wait


@cache
def set_up() -> None:
    _native.set_up(_bundled_daemon())


def _bundled_daemon() -> Path:
    """An installer puts programs in a `bin` above the package, whatever its scheme."""
    for folder in Path(__file__).absolute().parents:
        if (folder / "bin/a13n-envd").is_file() and (folder / "bin/envd").is_file():
            return folder / "bin/envd"
    raise Error("the `envd` that comes with this package is missing; install eip-envd again")


@atexit.register
def _close_all() -> None:
    if call := _native.finish():
        block_on(wait(call))


os.register_at_fork(before=_native.pause, after_in_parent=_native.resume)
