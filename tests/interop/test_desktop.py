"""The desktop through the published client, `eip screenshot` and MCP, with its pixels checked."""

import asyncio
import base64
import contextlib
import io
import json
import os
import subprocess

import a13n_envd_client as client
import pytest
from a13n_envd_client.eip import v1 as eip
from PIL import Image
from test_mcp import EIP, connect
from test_published_client import context, http, stdio, websocket

BLUE, ORANGE = (32, 96, 192), (255, 128, 0)
# An orange button on blue, from (400, 300) to (600, 400). It prints the text that was typed.
WINDOW = """
fconfigure stdout -encoding utf-8 -buffering line
wm geometry . 800x600+0+0; . configure -background #2060c0
place [entry .text] -x 0 -y 500
button .go -background #ff8000 -activebackground #ff8000 -command {puts [.text get]}
place .go -x 400 -y 300 -w 200 -h 100
tkwait visibility .go; focus -force .text; update; update; winfo pointerx .; puts ready
"""


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield process.stdout
        finally:
            process.terminate()


@pytest.fixture
def window(request, monkeypatch, tmp_path):
    """Gives what the program prints."""
    flags = ["-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "800x600x24"]
    (tmp_path / "window.tcl").write_text(WINDOW)
    with running("Xvfb", *flags, *getattr(request, "param", [])) as server:
        monkeypatch.setenv("DISPLAY", f":{server.readline().strip()}")
        with running("wish", tmp_path / "window.tcl") as printed:
            assert printed.readline() == "ready\n"
            yield printed


def assert_shows(jpeg, size, colours):
    picture = Image.open(io.BytesIO(jpeg))
    assert (picture.format, picture.size) == ("JPEG", size)
    for point, colour in colours.items():
        assert picture.getpixel(point) == pytest.approx(colour, abs=8)


@pytest.mark.parametrize(
    ("carrier", "allows_sudo", "window"),
    [(stdio, True, []), (http, False, []), (websocket, True, ["-extension", "MIT-SHM"])],
    ids=["stdio", "http-in-a-worker", "websocket-without-shared-memory"],
    indirect=["window"],
)
def test_the_published_client(carrier, allows_sudo, window, tmp_path):
    config = {"computer_use": True, "execution": {"allow_sudo": allows_sudo}}

    async def work(session):
        async with session.observe_computer(max_dimension=400) as reader:
            jpeg = b"".join([chunk async for chunk in reader])
        assert_shows(jpeg, (400, 300), {(190, 175): BLUE, (210, 175): ORANGE})
        seen = reader.opened.observation.observation_id
        region = eip.ComputerRegion(left=150, top=150, right=250, bottom=200)
        async with session.zoom_computer(observation_id=seen, region=region) as reader:
            jpeg = b"".join([chunk async for chunk in reader])
        assert_shows(jpeg, (200, 100), {(80, 50): BLUE, (120, 50): ORANGE})

        text = eip.ComputerTypeTextParams(context=context(), text="Grüße, 世界")
        assert (await session.client.computer_type_text(text)).effect == "executed"
        point = eip.ComputerPoint(x=250, y=175)
        await session.client.computer_click(
            eip.ComputerClickParams(
                context=context(), observation_id=seen, point=point, button=eip.ComputerButton.LEFT
            )
        )
        assert window.readline() == "Grüße, 世界\n"

    async def run():
        async with (
            asyncio.timeout(120),
            carrier(tmp_path, CONFIG_JSON=json.dumps(config)) as transport,
            await client.EIPDeviceConnection.initialize(transport, expected_device_id=None) as it,
            await it.open_session() as session,
        ):
            await work(session)

    asyncio.run(run())


def test_a_screenshot_is_saved(window, tmp_path, monkeypatch):
    def eip(*words):
        return subprocess.run([EIP, *words], cwd=tmp_path, capture_output=True)

    assert eip("screenshot", "now.jpg").returncode == 0
    assert_shows((tmp_path / "now.jpg").read_bytes(), (800, 600), {(500, 350): ORANGE})
    assert_shows(eip("screenshot", "--size", "400", "-").stdout, (400, 300), {(20, 20): BLUE})
    assert b'name it "now.jpg"' in eip("screenshot", "now.png").stderr
    assert b"no such screen" in eip("screenshot", "--screen", "absent", "-").stderr
    assert b"out of a sandbox" in eip("--sandbox", "screenshot", "-").stderr
    monkeypatch.delenv("DISPLAY")
    assert b"DISPLAY is not set" in eip("screenshot", "-").stderr


async def screenshot_over_mcp(target, folder):
    async with connect(target, folder, "--desktop") as model:
        _, picture = (await model.call_tool("computer", {"action": "screenshot"})).content
        assert picture.mime_type == "image/jpeg"
        return base64.b64decode(picture.data)


def test_a_model_gets_the_tool_only_on_request(window, tmp_path):
    async def work():
        async with connect("local", tmp_path, "--all-tools") as model:
            assert "computer" not in [tool.name for tool in (await model.list_tools()).tools]
        assert_shows(await screenshot_over_mcp("local", tmp_path), (800, 600), {(20, 20): BLUE})

    asyncio.run(work())


def test_a_container_gets_a_screen_of_its_own(tmp_path):
    image = f"eiptest-desktop:{os.getpid()}"
    script = f"""mkdir bin tmp; cp /bin/busybox bin; bin/busybox --install bin; chmod 1777 tmp
        programs="/usr/bin/Xvfb /usr/bin/xkbcomp"
        cp -rL --parents $programs $(ldd $programs | grep -o '/lib[^ ]*') /usr/share/X11/xkb .
        tar c . | docker import - {image}"""
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True, capture_output=True)
    try:
        jpeg = asyncio.run(screenshot_over_mcp(f"docker:{image}", tmp_path))
        assert_shows(jpeg, (1280, 800), {(20, 20): (0, 0, 0)})
    finally:
        subprocess.run(["docker", "rmi", image], check=True, capture_output=True)
