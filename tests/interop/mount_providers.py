"""Drives envd with the providers of a13n-environment 0.0.28. `run` supplies that release."""

import asyncio
import contextlib
import os

import a13n_environment as a13n
import pytest
from a13n_environment import commands, files, local_envd, remote_envd, retention
from launch import DEVICE_ID, ENVD, TOKEN, dialling, listening

POLICY = retention.EnvironmentOutputPolicy(
    max_inline_bytes=999, max_output_bytes=999, overflow="fail"
)


def remote(provider, runtime):
    state = a13n.EnvironmentState(
        provider_key=provider.key, state_version="1", state={"daemon_environment_id": DEVICE_ID}
    )
    configuration = remote_envd.RemoteEnvdProviderConfiguration()
    return provider.create_environment(
        configuration=configuration, environment_id="e", state=state, runtime=runtime
    )


@contextlib.asynccontextmanager
async def http(folder):
    async with listening(folder) as url:
        backend = remote_envd.HttpEnvdBackendConfiguration(endpoint=url)
        runtime = remote_envd.HttpEnvdProviderRuntime(
            backend, remote_envd.HttpEnvdCredential(token=TOKEN)
        )
        yield remote(remote_envd.HttpEnvdEnvironmentProvider(), runtime)


@contextlib.asynccontextmanager
async def websocket(folder):
    async with (
        remote_envd.WebSocketEnvdConnections() as connections,
        dialling(folder, lambda connection: connections.attach(DEVICE_ID, connection)),
    ):
        runtime = remote_envd.WebSocketEnvdProviderRuntime(
            connections, remote_envd.WebSocketEnvdBackendConfiguration()
        )
        yield remote(remote_envd.WebSocketEnvdEnvironmentProvider(), runtime)


@contextlib.asynccontextmanager
async def local(folder):
    (folder / "work").mkdir()
    (link := folder / "a13n-envd-0.0.10").symlink_to(os.path.abspath(ENVD))
    configuration = local_envd.LocalEnvdProviderConfiguration(
        workspace={"path": folder / "work"},
        execution_network="deny",
        shell_profiles=[
            {"profile_id": "default", "executable": "/bin/sh", "fixed_arguments": ["-c"]}
        ],
    )
    runtime = local_envd.LocalEnvdProviderRuntime(
        link, local_envd.TemporaryLocalEnvdRuntimeAllocator()
    )
    yield local_envd.LocalEnvdEnvironmentProvider().create_environment(
        configuration=configuration, environment_id="e", state=None, runtime=runtime
    )


async def use(operations, folder, is_confined):
    content = os.urandom(9 << 20)

    async def pieces():
        yield content

    await operations.files.mkdir("/d")
    await operations.files.write_bytes_stream("/d/blob", pieces(), mode="create")
    assert (
        b"".join([piece async for piece in operations.files.read_bytes_stream("/d/blob")])
        == content
    )
    await operations.files.write_text("/d/a.txt", "needle\n", mode="create")
    await operations.files.move("/d/a.txt", "/b.txt")
    search = files.FileTextSearchRequest(root="/", pattern="needle", max_matches=9)
    assert [match.path for match in (await operations.files.search_text(search)).matches] == [
        "/b.txt"
    ]

    (folder / "beside").touch()
    command = commands.ShellCommand(profile_id="default", script="cp b.txt ran; test -e ../beside")
    ran = await operations.shell.exec(
        commands.CommandRequest(command=command, output_policy=POLICY)
    )
    assert (ran.status.exit_code, (folder / "work/ran").read_text()) == (
        int(is_confined),
        "needle\n",
    )

    (folder / "work/out").symlink_to(folder / "beside")
    with pytest.raises(a13n.EnvironmentError):
        await operations.files.read_text("/out")


@pytest.mark.parametrize("provider", [http, websocket, local])
def test_files_and_commands(provider, tmp_path):
    async def run():
        async with asyncio.timeout(120), provider(tmp_path) as environment, environment:
            await environment.prepare()
            await use(environment.operations, tmp_path, provider is local)

    asyncio.run(run())
