"""`execute`, from a box and as a tool."""

import json
import os
import subprocess
import sys
from pathlib import Path

import eip
import pytest

PNG = b"\x89PNG"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
PLOTS = "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar([1], [2]); None"


def test_variables_outlast_an_exception_and_a_timeout(box):
    done = box.execute("python", "x = 41; print('hi'); output(a=settings['a'])", settings={"a": 1})
    assert (done.outcome, done.stdout, done.output) == ("success", "hi\n", {"a": 1})
    failed = box.execute("python", "x += 1; 1 / 0")
    assert failed.outcome == "failed" and "ZeroDivisionError" in failed.error
    assert box.execute("python", "while True: pass", timeout=0.1).outcome == "timeout"
    assert box.execute("python", "x").value == "42"
    with pytest.raises(eip.InvalidInput, match="there is no runtime"):
        box.execute("ruby", "1")


def test_a_png_in_a_buffer_is_a_picture(box):
    [picture] = box.execute("node", "Buffer.from('\\x89PNG and so on', 'latin1')").pictures
    assert picture == eip.Picture("image/png", PNG + b" and so on")


def test_figures_come_back_once(tmp_path):
    pytest.importorskip("matplotlib")
    with eip.enter("local", cwd=tmp_path, env={"PATH": PATH}) as box:
        first, second = box.execute("python", PLOTS, timeout=300).pictures
        assert first.data.startswith(PNG) and second.data.startswith(PNG) and first != second
        assert box.execute("python", "1").pictures == []
        assert len(box.execute("python", "plt.subplots()[0]").pictures) == 1
        reply = box.tools(all=True).call("execute", {"runtime": "python", "code": PLOTS})
        assert (reply.picture, *reply.more_pictures) == (first, second)


def test_figures_reach_a_folder_and_an_mcp_client(tmp_path):
    pytest.importorskip("matplotlib")
    env = {**os.environ, "PATH": PATH}
    subprocess.run(["eip", "exec", "python", PLOTS, "--pictures", tmp_path], env=env, check=True)
    assert (tmp_path / "figure-2.png").read_bytes().startswith(PNG)

    line = ["eip", "--on", "local", "mcp", "--all-tools"]
    with subprocess.Popen(line, env=env, stdin=-1, stdout=-1, text=True) as server:

        def ask(method, **params):
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"]

        about = {"name": "test", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=about)
        result = ask("tools/call", name="execute", arguments={"runtime": "python", "code": PLOTS})
    assert [block["type"] for block in result["content"]] == ["text", "image", "image"]
