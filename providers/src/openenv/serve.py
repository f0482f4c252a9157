"""Serves an OpenEnv environment on the guest's loopback. The arguments are its app and a port.

The port is bound and printed before anything is imported. So the host's first request simply
waits, until the app answers it or this process ends. All else that is printed goes to stderr.
"""

from __future__ import annotations

import importlib
import os
import socket
import sys
from typing import Any

MAX_MESSAGE_BYTES = 100 << 20


def load(name: str) -> Any:
    """Imports it from the top of its folder as OpenEnv's Dockerfile does, or else as a package."""
    module, _, attribute = name.partition(":")
    above, package = os.path.split(os.getcwd())
    sys.path.insert(0, os.getcwd())
    if os.path.basename(above).startswith("eip-openenv-"):
        sys.path.insert(1, above)
    else:
        sys.path.append(above)
    try:
        return getattr(importlib.import_module(module), attribute)
    except ImportError as error:
        if "relative import" not in str(error):
            raise
    return getattr(importlib.import_module(f"{package}.{module}"), attribute)


def main(app: str, port: str) -> None:
    listener = socket.create_server(("127.0.0.1", int(port)))
    print(listener.getsockname()[1], flush=True)
    os.dup2(2, 1)
    try:
        uvicorn = importlib.import_module("uvicorn")
    except ModuleNotFoundError:
        sys.exit(f"{sys.executable} has no uvicorn. Install openenv there, or give --image.")
    # Without pings, an episode outlasts a host that is slow or asleep.
    config = uvicorn.Config(
        load(app), access_log=False, ws_ping_interval=None, ws_max_size=MAX_MESSAGE_BYTES
    )
    uvicorn.Server(config).run(sockets=[listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
