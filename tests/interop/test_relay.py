"""The published client and a13n-harness, through `eip stdio`."""

import asyncio
import contextlib
from pathlib import Path

import a13n_envd_client as client
import pytest
from a13n_envd_client.eip.v1 import EgressPolicy
from a13n_harness.environment import commands
from a13n_harness.environment.attachments import DeviceEIPSessionSource
from a13n_harness.environment.retention import EnvironmentOutputPolicy
from a13n_harness.providers.environment.eip import open_eip_environment
from launch import ENVD, PIPE, listening
from test_published_client import round_trip

EIP = Path(ENVD).with_name("eip")


@contextlib.asynccontextmanager
async def relay(folder, *flags):
    process = await asyncio.create_subprocess_exec(
        EIP, *flags, "stdio", cwd=folder / "work", stdin=PIPE, stdout=PIPE
    )
    transport = client.StdioTransport.from_process(process)
    async with await client.EIPDeviceConnection.initialize(
        transport, expected_device_id=None
    ) as device:
        yield device
    assert await process.wait() == 0


@contextlib.asynccontextmanager
async def local(folder, *flags):
    (folder / "work").mkdir()
    async with relay(folder, *flags) as device:
        yield device


def sandbox(folder, *flags):
    return local(folder, "--sandbox", *flags)


@contextlib.asynccontextmanager
async def http(folder, *flags):
    async with (
        listening(folder) as url,
        relay(folder, "--on", url, "--token-file", folder / "token", *flags) as device,
    ):
        yield device


@pytest.mark.parametrize("target", [local, sandbox, http])
def test_the_published_client(target, tmp_path):
    public = EgressPolicy.model_validate_json('{"destinations": {"mode": "public"}}')

    async def run():
        async with (
            asyncio.timeout(120),
            target(tmp_path) as device,
            await device.open_session(egress=public if target is sandbox else None) as session,
        ):
            await round_trip(session, tmp_path)

    asyncio.run(run())


@pytest.mark.parametrize("target", [local, http])
def test_the_harness(target, tmp_path):
    path = str(tmp_path / "work/blob")

    async def content():
        yield b"x" * (3 << 20)

    async def run():
        async with (
            asyncio.timeout(120),
            target(tmp_path, "--var", "WHO=noor") as device,
            open_eip_environment(
                provider_key="eip",
                environment_id="relayed",
                execution_id="first",
                session_source=DeviceEIPSessionSource(device),
                device_id=device.descriptor.device_id,
                path_style=device.descriptor.path_style,
            ) as environment,
        ):
            files, shell = environment.operations.files, environment.operations.shell
            await files.write_bytes_stream(path, content(), mode="create")
            assert await files.read_bytes(path) == b"x" * (3 << 20)
            script = commands.ShellCommand(profile_id="default", script="echo $WHO; wc -c < blob")
            policy = EnvironmentOutputPolicy(
                max_inline_bytes=100, max_output_bytes=100, overflow="fail"
            )
            ran = await shell.exec(commands.CommandRequest(command=script, output_policy=policy))
            assert ran.output.stdout.inline == b"noor\n3145728\n"

    asyncio.run(run())
