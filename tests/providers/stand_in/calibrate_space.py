"""Drives the stand-in with AgentLane's own client. The provider suite gives the arguments."""

import asyncio
import sys

from agentlane.runtime import CancellationToken
from agentlane_space import SpaceError, SpaceSandbox


async def main(url: str, sandbox_id: str, token: str) -> None:
    assert url.startswith("http://127.0.0.1:"), "this must not reach the service"
    sandbox = SpaceSandbox(
        api_url=url, data_plane_url=url, token=lambda: token, sandbox_id=sandbox_id
    )
    never = CancellationToken()
    script = ["sh", "-c", "echo $A; echo no >&2; exit 4"]
    ran = await sandbox.execute(script, cwd="/", env={"A": "b"}, cancellation_token=never)
    assert (ran.exit_code, ran.stdout, ran.stderr) == (4, b"b\n", b"no\n"), ran
    slow = await sandbox.execute(["sleep", "600"], cwd="/", timeout=0.1, cancellation_token=never)
    assert slow.timed_out and not sandbox.needs_recovery
    try:
        await sandbox.execute(["seq", "999"], cwd="/", output_limit=9, cancellation_token=never)
    except SpaceError:
        pass
    assert sandbox.needs_recovery


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
