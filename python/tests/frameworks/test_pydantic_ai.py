import subprocess
import sys

import eip
import pytest

from .needs import containers, framework

framework("pydantic_ai")

from eip.pydantic_ai import EipBackend, EipWorkspace
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel as Model
from pydantic_ai.workspaces import (
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    conformance,
)

pytestmark = pytest.mark.anyio


class TestConformance(conformance.WorkspaceBackendSuite):
    """The user is not root, or the suite would skip its case on permissions."""

    @pytest.fixture(scope="class")
    @staticmethod
    async def backend(worker_image):
        backend = EipBackend(f"docker:{worker_image}")
        yield backend
        await backend.destroy()

    @pytest.fixture
    async def fresh_backend(self, worker_image):
        made = []

        def make():
            made.append(EipBackend(f"docker:{worker_image}"))
            return made[-1]

        yield make
        for backend in made:
            await backend.destroy()

    @pytest.fixture
    def attach_backend(self, worker_image):
        return lambda ref: EipBackend(f"docker:{worker_image}", ref=ref)

    @pytest.fixture
    def destroy_environment(self, worker_image):
        """From outside, so that the backend has to notice."""
        return lambda backend: eip.aio.destroy(f"docker:{worker_image}", id=backend.ref.id)

    @pytest.fixture(autouse=True)
    def nothing_is_skipped(self, monkeypatch):
        monkeypatch.setattr(pytest, "skip", pytest.fail)


def test_the_suite_is_the_one_that_the_manual_counts():
    assert sum(name.startswith("test_") for name in dir(TestConformance)) == 48


async def test_an_agent_goes_on_where_its_history_left_off(image):
    workspace = EipWorkspace(f"docker:{image}")
    agent = Agent(Model(), capabilities=[workspace])
    counts = []

    @agent.output_validator
    async def count(ctx: RunContext, output: str) -> str:
        done = await ctx.workspace.run("echo >> visits; wc -l < visits", shell=True)
        counts.append(int(done.stdout))
        return output

    first = await agent.run("once")
    again = await agent.run("twice", message_history=first.all_messages())
    other = await agent.run("elsewhere")
    assert counts == [1, 2, 1]
    for result in (again, other):
        await workspace.destroy(result.workspace.ref)
    assert containers(image) == []


async def test_a_detached_process_outlives_a_close_a_drop_and_an_exit(image):
    program = f"""
import asyncio, eip.pydantic_ai
async def detach():
    backend = eip.pydantic_ai.EipBackend("docker:{image}")
    done = await backend.run("setsid sleep 600 & echo $!", shell=True)
    print(backend.ref.id, int(done.stdout))
    return backend
closed, dropped, kept = (asyncio.run(detach()) for _ in range(3))
asyncio.run(closed.aclose())
del dropped
"""
    running = []
    for line in subprocess.check_output([sys.executable, "-c", program], text=True).splitlines():
        id, pid = line.split()
        backend = EipBackend(f"docker:{image}", ref=WorkspaceRef(provider="eip", id=id))
        running.append(await backend.exists(f"/proc/{pid}"))
        await backend.destroy()
    assert running == [True] * 3


@pytest.mark.parametrize("target", ["docker:any", "local"])
def test_a_ref_leads_to_no_other_environment(target):
    ref = WorkspaceRef(provider="eip", id="production")
    assert EipWorkspace(target).get_workspace(None, ref=ref) is None
    with pytest.raises(eip.InvalidInput, match="not one of this target's"):
        EipBackend(target, ref=ref)


async def test_a_box_stays_its_owners(box):
    backend = EipBackend(box)
    await backend.write_bytes(box.resolve("a"), b"shared")
    await backend.aclose()
    with pytest.raises(eip.Unsupported):
        await backend.destroy()
    assert box.read("a") == b"shared"


async def test_a_target_takes_options_and_tells_of_limits(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    backend = EipBackend("local", cwd=tmp_path / "link", env={"A": "set"})
    assert await backend.working_dir() == str(tmp_path / "real")
    assert (await backend.run("printf $A", shell=True)).stdout == "set"
    with pytest.raises(WorkspaceOutputLimitError):
        await backend.run(["head", "-c", "11M", "/dev/zero"])
    with pytest.raises(WorkspaceTimeoutError):
        await backend.run(["sleep", "600"], timeout=0.1)
    await backend.aclose()


async def test_a_move_crosses_filesystems(image):
    async with eip.aio.enter(f"docker:{image}") as box:
        await box.write("/tmp/a", "moved")
        await EipBackend(box).move("/tmp/a", "/dev/shm/b")
        assert (await box.read("/dev/shm/b"), await box.exists("/tmp/a")) == (b"moved", False)
