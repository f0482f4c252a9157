"""Starts envd as the published hosts do, working in `work` of a folder."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

from websockets.asyncio.server import serve

ENVD = os.environ.get("ENVD", Path(__file__).parents[2] / "target/debug/envd")
DEVICE_ID = "interop"
TOKEN = "interop-token"
PIPE = asyncio.subprocess.PIPE


@contextlib.asynccontextmanager
async def daemon(folder, **settings):
    (folder / "token").write_text(TOKEN)
    (folder / "work").mkdir()
    settings |= {"RUNTIME_DIR": folder / "runtime", "FULL_CONTROL": 1, "DEVICE_ID": DEVICE_ID}
    variables = {f"A13N_ENVD_{name}": str(value) for name, value in settings.items()}
    process = await asyncio.create_subprocess_exec(
        ENVD, cwd=folder / "work", env=os.environ | variables, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


@contextlib.asynccontextmanager
async def listening(folder, **settings):
    """Gives its URL."""
    async with daemon(
        folder,
        TRANSPORT="http",
        HTTP_BIND="127.0.0.1:0",
        HTTP_CREDENTIAL_FILE=folder / "token",
        HTTP_PLAINTEXT_SCOPE="loopback",
        **settings,
    ) as process:
        yield f"http://{json.loads(await process.stderr.readline())['address']}"


@contextlib.asynccontextmanager
async def dialling(folder, on_connection, **settings):
    async with (
        serve(on_connection, "127.0.0.1", 0, subprotocols=["eip.v1"], max_size=None) as server,
        daemon(
            folder,
            TRANSPORT="reverse_websocket",
            REVERSE_WS_URL=f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/",
            REVERSE_WS_CREDENTIAL_FILE=folder / "token",
            **settings,
        ),
    ):
        yield
