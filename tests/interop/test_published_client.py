"""Drives envd with the published Python client, which rejects whatever it does not expect.

ENVD names the binary; the default is the debug build.
"""

import asyncio
import contextlib
import json
import os
import uuid
from pathlib import Path

import a13n_envd_client as client
import pytest
from a13n_envd_client.eip import v1 as eip
from websockets.asyncio.server import serve

ENVD = os.environ.get("ENVD", Path(__file__).parents[2] / "target/debug/envd")
TOKEN = "interop-token"
PIPE = asyncio.subprocess.PIPE


@contextlib.asynccontextmanager
async def daemon(folder, **settings):
    settings |= {"RUNTIME_DIR": folder / "runtime", "FULL_CONTROL": 1}
    variables = {f"A13N_ENVD_{name}": str(value) for name, value in settings.items()}
    process = await asyncio.create_subprocess_exec(
        ENVD, cwd=folder, env=os.environ | variables, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@contextlib.asynccontextmanager
async def stdio(folder):
    async with daemon(folder) as process:
        yield client.StdioTransport.from_process(process)


@contextlib.asynccontextmanager
async def http(folder):
    async with daemon(
        folder,
        TRANSPORT="http",
        HTTP_BIND="127.0.0.1:0",
        HTTP_CREDENTIAL_FILE=folder / "token",
        HTTP_PLAINTEXT_SCOPE="loopback",
    ) as process:
        address = json.loads(await process.stderr.readline())["address"]
        yield client.HttpTransport(f"http://{address}", TOKEN)


@contextlib.asynccontextmanager
async def websocket(folder):
    dialled = asyncio.Queue()

    async def hold(connection):
        dialled.put_nowait(connection)
        await connection.wait_closed()

    async with (
        serve(hold, "127.0.0.1", 0, subprotocols=["eip.v1"]) as server,
        daemon(
            folder,
            TRANSPORT="reverse_websocket",
            REVERSE_WS_URL=f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/",
            REVERSE_WS_CREDENTIAL_FILE=folder / "token",
        ),
    ):
        yield client.AcceptedWebSocketTransport(await dialled.get())


def context():
    return eip.EIPCallContext(operation_id=uuid.uuid4().hex)


def script(source):
    command = eip.ShellCommand(kind="shell", profile_id="default", script=source)
    return eip.CommandRequest(command=command)


async def round_trip(session, folder):
    content, path = os.urandom(3 << 20), eip.EIPPath(path=str(folder / "blob"))
    async with session.open_writer(path, mode="create") as writer:
        # The client cannot send a piece of 1 MiB or more to a daemon with the default frame size.
        for start in range(0, len(content), 1 << 19):
            await writer.write(content[start : start + (1 << 19)])
        await writer.commit()
    async with session.open_reader(path) as reader:
        assert b"".join([chunk async for chunk in reader]) == content

    run = eip.ShellExecParams(context=context(), request=script("cat blob; echo é > note; exit 4"))
    ran = await session.client.shell_exec(run)
    assert ran.status.exit_code == 4
    assert await session.client.shell_exec(run) == ran
    pages = session.open_output(ran.output.stdout.reference)
    assert b"".join([page async for page in pages]) == content

    found = await session.client.file_search(
        eip.FileSearchParams(
            context=context(),
            root=eip.EIPPath(path=str(folder / "note")),
            query="é",
            mode=eip.SearchMode.LITERAL,
            max_line_length=10,
        )
    )
    assert [match.preview for match in found.matches] == ["é"]

    started = await session.client.process_start(
        eip.ProcessStartParams(context=context(), request=script("sleep 600"))
    )
    killed = await session.client.process_kill(
        eip.ProcessKillParams(context=context(), handle=started.process.handle)
    )
    assert killed.process.status.signal == "kill"

    with pytest.raises(client.EIPMethodError) as refusal:
        await session.client.file_mkdir(eip.FileMkdirParams(context=context(), path=path))
    assert refusal.value.error.data.error_type == "conflict"


@pytest.mark.parametrize("carrier", [stdio, http, websocket])
def test_files_and_commands(carrier, tmp_path):
    (tmp_path / "token").write_text(TOKEN)

    async def run():
        async with asyncio.timeout(120), carrier(tmp_path) as transport:
            device = await client.EIPDeviceConnection.initialize(transport, expected_device_id=None)
            async with device, await device.open_session() as session:
                await round_trip(session, tmp_path)

    asyncio.run(run())
