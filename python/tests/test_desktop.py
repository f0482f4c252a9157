"""The desktop, on an Xvfb."""

import subprocess

import eip
import pytest


@pytest.fixture
def screen(monkeypatch):
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "640x400x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
        yield
        server.terminate()


def test_a_box_has_a_desktop_only_on_request(screen, box):
    with pytest.raises(eip.Unsupported):
        box.screenshot()
    with eip.enter("local", desktop=True) as desk:
        whole, small = desk.screenshot(), desk.screenshot(size=256)
        assert whole[:2] == small[:2] == b"\xff\xd8" and len(small) < len(whole)
        with pytest.raises(eip.Error, match="no such screen"):
            desk.screenshot(screen="absent")
        assert "computer" not in [tool["name"] for tool in desk.tools(all=True).schemas]
        reply = desk.tools(desktop=True).call("computer", {"action": "screenshot"})
        assert (reply.text, reply.picture.data) == ("The screenshot is 640x400.", whole)
