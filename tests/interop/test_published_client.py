"""Drives envd with the published Python client, which rejects whatever it does not expect.

It suits both dialects, and `run` tries each. ENVD names the binary; the default is the debug build.
"""

import asyncio
import contextlib
import json
import os
import uuid

import a13n_envd_client as client
import pytest
from a13n_envd_client.eip import v1 as eip
from launch import DEVICE_ID, TOKEN, daemon, dialling, listening

HAS_MOUNTS = "mount_id" in eip.EIPPath.model_fields


@contextlib.asynccontextmanager
async def stdio(folder, **settings):
    async with daemon(folder, **settings) as process:
        yield client.StdioTransport.from_process(process)


@contextlib.asynccontextmanager
async def http(folder, **settings):
    async with listening(folder, **settings) as url:
        yield client.HttpTransport(url, TOKEN)


@contextlib.asynccontextmanager
async def websocket(folder, **settings):
    dialled = asyncio.Queue()

    async def hold(connection):
        dialled.put_nowait(connection)
        await connection.wait_closed()

    async with dialling(folder, hold, **settings):
        yield client.AcceptedWebSocketTransport(await dialled.get())


def context():
    return eip.EIPCallContext(operation_id=uuid.uuid4().hex)


def at(folder, name):
    if HAS_MOUNTS:
        return eip.EIPPath(mount_id="workspace", path=f"/{name}")
    return eip.EIPPath(path=str(folder / "work" / name))


def script(folder, source):
    command = eip.ShellCommand(kind="shell", profile_id="default", script=source)
    return eip.CommandRequest(command=command, cwd=at(folder, ""))


async def round_trip(session, folder):
    content, path = os.urandom(9 << 20), at(folder, "blob")
    async with session.open_writer(path, mode="create") as writer:
        await writer.write(content)
        await writer.commit()
    async with session.open_reader(path) as reader:
        assert b"".join([chunk async for chunk in reader]) == content
    async with session.open_reader(path) as abandoned:
        assert content.startswith(await anext(abandoned))
    await session.describe()

    run = eip.ShellExecParams(
        context=context(), request=script(folder, "head -c 99999 blob; echo é > note; exit 4")
    )
    ran = await session.client.shell_exec(run)
    assert ran.status.exit_code == 4
    assert await session.client.shell_exec(run) == ran
    pages = session.open_output(ran.output.stdout.reference)
    assert b"".join([page async for page in pages]) == content[:99999]

    found = await session.client.file_search(
        eip.FileSearchParams(
            context=context(),
            root=at(folder, "note"),
            query="é",
            mode=eip.SearchMode.LITERAL,
            max_line_length=10,
        )
    )
    assert [match.preview for match in found.matches] == ["é"]

    started = await session.client.process_start(
        eip.ProcessStartParams(context=context(), request=script(folder, "sleep 600"))
    )
    killed = await session.client.process_kill(
        eip.ProcessKillParams(context=context(), handle=started.process.handle)
    )
    assert killed.process.status.signal == "kill"

    with pytest.raises(client.EIPMethodError) as refusal:
        await session.client.file_mkdir(eip.FileMkdirParams(context=context(), path=path))
    assert refusal.value.error.data.error_type == "conflict"


@pytest.mark.parametrize("is_confined", [False, True], ids=["open", "confined"])
@pytest.mark.parametrize("carrier", [stdio, http, websocket])
def test_files_and_commands(carrier, is_confined, tmp_path):
    config = {"monitoring": {"cgroup_v2_directory": "/sys/fs/cgroup"}}
    if is_confined:
        config["execution"] = {"isolation": "required"}

    async def work(transport):
        if HAS_MOUNTS:
            opening = client.EIPSession.initialize(transport, expected_environment_id=DEVICE_ID)
            async with await opening as session:
                return await round_trip(session, tmp_path)
        device = await client.EIPDeviceConnection.initialize(transport, expected_device_id=None)
        async with device, await device.open_session() as session:
            await round_trip(session, tmp_path)
            await device.describe()
            while not (await device.metrics()).sample:
                pass

    async def run():
        async with (
            asyncio.timeout(120),
            carrier(tmp_path, CONFIG_JSON=json.dumps(config)) as transport,
        ):
            await work(transport)

    asyncio.run(run())
