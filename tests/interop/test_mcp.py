"""Drives `eip mcp` with the official Python client, on this machine and in a container."""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

EIP = str(Path(__file__).parents[2] / "target/debug/eip")


@pytest.fixture(params=["local", "docker"])
def target(request, tmp_path_factory):
    if request.param == "local":
        yield "local"
        return
    root, image = tmp_path_factory.mktemp("image"), f"eiptest-mcp:{os.getpid()}"
    script = f"""mkdir bin; cp /bin/busybox bin; bin/busybox --install bin
        tar c bin | docker import - {image}"""
    subprocess.run(["sh", "-ec", script], cwd=root, check=True, capture_output=True)
    yield f"docker:{image}"
    subprocess.run(["docker", "rmi", image], check=True, capture_output=True)


@contextlib.asynccontextmanager
async def connect(target, folder, *flags, mode="auto"):
    server = StdioServerParameters(
        command=EIP, args=["--on", target, "mcp", *flags], cwd=folder, env=dict(os.environ)
    )
    async with asyncio.timeout(120), Client(stdio_client(server), mode=mode) as client:
        yield client


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    return result.content[0].text, result.is_error


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_tools_share_one_place(target, tmp_path, mode):
    async def work():
        async with connect(target, tmp_path, mode=mode) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            assert names == ["read", "find", "grep", "edit", "patch", "write", "bash"]
            script = "echo old\n" + "#\n" * 50_000
            first, _ = await call(client, "write", path="a/run.sh", content=script)
            # An environment that is slow to start is described by the first result.
            assert (client.instructions + first).count("- Working directory") == 1
            edits = "<<<<<<< SEARCH\nold\n=======\nnew\n>>>>>>> REPLACE"
            await call(client, "patch", path="a/run.sh", edits=edits)
            assert await call(client, "bash", command="sh a/run.sh") == ("new", False)
            assert (await call(client, "grep", pattern="new"))[0].endswith("a/run.sh:1:echo new")
            assert (await call(client, "find", pattern="**/*.sh"))[0].endswith("\na/run.sh")
            assert (await call(client, "read", path="absent"))[1]
            tail, _ = await call(client, "bash", command="seq 3000")
            log = tail.rsplit("Full output: ")[1].rstrip("]")
            assert (await call(client, "read", path=log, limit=1))[0].startswith("1\n")
            await call(client, "bash", command=f"rm {log}")

    asyncio.run(work())
    assert (tmp_path / "a").exists() == (target == "local")


def test_cancelling_a_call_ends_its_command(target, tmp_path):
    async def work():
        async with connect(target, tmp_path) as client:
            await call(client, "bash", command="mkfifo started alive")
            holder = "exec 3> alive; echo > started; sleep 600"
            slow = asyncio.create_task(call(client, "bash", command=holder))
            watcher = asyncio.create_task(call(client, "bash", command="cat alive; echo ended"))
            await call(client, "bash", command="cat started")
            slow.cancel()
            assert await watcher == ("ended", False)

    asyncio.run(work())


def test_flags_choose_the_tools_and_the_folder(tmp_path):
    async def work():
        flags = ["--include", "bash,shell,write", "--exclude", "write", "--cwd", "/usr"]
        async with connect("local", tmp_path, *flags) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["bash", "shell"]
            assert await call(client, "bash", command="pwd") == ("/usr", False)
            assert (await call(client, "write", path=str(tmp_path / "f"), content=""))[1]

    asyncio.run(work())


@pytest.mark.parametrize("target", ["docker"], indirect=True)
@pytest.mark.parametrize("fate", [["restart", "-t0"], ["stop", "-t0"], ["rm", "-f"]], ids=str)
def test_the_tools_go_on_whatever_becomes_of_their_container(target, tmp_path, fate):
    async def work():
        async with connect(target, tmp_path) as client:
            await call(client, "bash", command="echo kept > note")
            container, _ = await call(client, "bash", command="hostname")
            subprocess.run(["docker", *fate, container], check=True, capture_output=True)
            text, _ = await call(client, "read", path="note")
            assert "entered again" in text
            assert text.startswith("kept") if "restart" in fate else "made anew" in text
            assert await call(client, "bash", command="echo on") == ("on", False)

    asyncio.run(work())
