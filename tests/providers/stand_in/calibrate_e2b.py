"""Drives the stand-in with E2B's own SDK. The provider suite gives the URL and key."""

import os
import sys

from e2b import CommandExitException, Sandbox, SandboxQuery


def main(folder: str) -> None:
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        assert os.environ[name].startswith("http://127.0.0.1:"), "this must not reach the service"
    sandbox = Sandbox.create(
        "base",
        timeout=60,
        metadata={"purpose": "calibration"},
        envs={"A": "b"},
        allow_internet_access=True,
        lifecycle={"on_timeout": "kill", "auto_resume": False},
    )
    assert sandbox.is_running()
    assert sandbox.commands.run("echo $A").stdout == "b\n"
    try:
        sandbox.commands.run("echo no >&2; exit 4")
        raise AssertionError("the exit code was lost")
    except CommandExitException as failure:
        assert (failure.exit_code, failure.stderr) == (4, "no\n")

    path = f"{folder}/deep/file"
    assert not sandbox.files.exists(path)
    sandbox.files.write(path, b"\0bytes")
    assert sandbox.files.exists(path)
    assert sandbox.files.read(path, format="bytes") == b"\0bytes"

    cat = sandbox.commands.run("cat", background=True, stdin=True)
    sandbox.commands.send_stdin(cat.pid, "typed")
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "typed"
    assert sandbox.commands.run("exec sleep 600", background=True).kill()

    before = sandbox.get_info().end_at
    sandbox.set_timeout(600)
    assert sandbox.get_info().end_at > before
    sandbox.pause(keep_memory=True)
    pages = Sandbox.list(query=SandboxQuery(metadata={"purpose": "calibration"}))
    listed = []
    while pages.has_next:
        listed += pages.next_items()
    assert [(row.sandbox_id, row.state.value) for row in listed] == [(sandbox.sandbox_id, "paused")]
    resumed = Sandbox.connect(sandbox.sandbox_id, timeout=60)
    assert resumed.commands.run("echo back").stdout == "back\n"
    assert resumed.kill()
    assert not resumed.kill()


if __name__ == "__main__":
    main(sys.argv[1])
