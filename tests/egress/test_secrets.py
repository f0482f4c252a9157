"""A command uses a secret, and never sees it."""

import base64
import re
from pathlib import Path

import pytest
import websockets
from rig import BEARER, CURL, must, sandboxed, started

SENTINEL = r"a13n_[0-9a-f]{8}_API_KEY"


@pytest.mark.parametrize("port", [443, 8443])
@pytest.mark.parametrize(("flag", "version"), [("--http1.1", "1.1"), ("--http2", "2.0")])
def test_it_goes_in_and_does_not_come_back(world, flag, version, port):
    url = f"https://api.test:{port}/echo"
    printed = must(sandboxed(f"{CURL} -i {flag} {BEARER} {url} {url}", *world.with_secret()))
    assert len(re.findall(f"x-echo: Bearer {SENTINEL}", printed)) == 2
    assert re.search(f"Bearer {SENTINEL} over {version}$", printed) and world.secret not in printed
    assert {"path": "/echo", "authorization": f"Bearer {world.secret}"} in world.seen()


def test_the_basic_form_does_not_come_back_either(world):
    script = f"{CURL} -u me:$API_KEY https://api.test/echo"
    login = base64.b64decode(must(sandboxed(script, *world.with_secret())).split()[1])
    assert re.fullmatch(f"me:{SENTINEL}", login.decode())


def test_it_goes_nowhere_else(world):
    script = f"""
        {CURL} {BEARER} https://other.test/echo http://api.test/echo
        {CURL} {BEARER} --location-trusted https://api.test/redirect
        {CURL} {BEARER} -H 'Host: other.test' --http1.1 https://api.test/echo
        {CURL} {BEARER} -H 'Host: other.test' --http2 https://api.test/echo
        {CURL} {BEARER} -X TRACE https://api.test/echo
        {CURL} -H "Authorization: $SECOND" https://api.test/echo
    """
    flags = world.with_secret("--secret", "SECOND@deep.cdn.test")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECOND", "another-secret")
        assert must(sandboxed(script, *flags)).count("the gateway: blocked") == 4
    requests = [line for line in world.seen() if "path" in line]
    assert [it["path"] for it in requests] == ["/echo", "/echo", "/redirect", "/open"]
    assert [it["path"] for it in requests if world.secret in it["authorization"]] == ["/redirect"]


def test_a_server_that_cannot_be_verified_gets_nothing(world):
    script = f"{CURL} -k --fail-with-body {BEARER} https://api.test/echo"
    done = sandboxed(script, "--secret", "API_KEY@api.test")
    assert done.returncode != 0 and "--ca-file" in done.stderr and "--ca-file" in done.stdout
    assert not any("path" in line for line in world.seen())


def test_a_server_that_speaks_first_is_passed_through(world):
    script = """python3 -c 'import socket
print(socket.create_connection(("api.test", 2222)).recv(5))'"""
    assert must(sandboxed(script, *world.with_secret())) == "b'hello'\n"


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_no_coding_and_no_size_hides_it(world, version):
    def get(page):
        script = f"{CURL} {version} --compressed {BEARER} https://api.test/{page}"
        return must(sandboxed(script, *world.with_secret()))

    assert re.fullmatch(rf"\.{{{1 << 20}}}{SENTINEL}", get("gzip"))
    assert get("large") == "." * (4 << 20) + "*" * len(world.secret)
    assert "compressed in a way" in get("brotli")


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_an_event_does_not_wait_for_the_next(world, version):
    script = f"""{CURL} -N {version} {BEARER} https://api.test/events |
        {{ read -r first; echo "$first"; {CURL} {BEARER} https://api.test/go-on; cat; }}"""
    printed = must(sandboxed(script, *world.with_secret()))
    assert re.fullmatch(f"data: first\n\n{SENTINEL}\n", printed)


def test_grpc_streams_both_ways_and_has_its_trailers(world):
    Path("call.js").write_text("""
        const session = require("node:http2").connect("https://api.test");
        const call = session.request(
            { ":method": "POST", ":path": "/grpc", authorization: process.env.API_KEY });
        let left = 2;
        call.on("data", (message) => {
            console.log(message[4] === message.length - 5, message.subarray(5).toString());
            --left ? call.write("again") : call.end();
        });
        call.on("trailers", (it) => console.log(it["grpc-status"], it["grpc-message"]));
        call.on("end", () => session.close()).write("first");
    """)
    *messages, trailers = must(sandboxed("node call.js", *world.with_secret())).splitlines()
    assert messages == [f"true {'*' * len(world.secret)}s"] * 2
    assert trailers == "0 " + "*" * len(world.secret)


def test_a_websocket_gets_it_at_the_opening(world):
    library = Path(websockets.__file__).parent
    Path("talk.py").write_text(f"""
import os, sys
sys.path.append("{library.parent}")
from websockets.sync.client import connect
headers = {{"Authorization": os.environ["API_KEY"]}}
with connect("wss://api.test/", additional_headers=headers) as it:
    for _ in range(2):
        it.send("?")
        print(it.recv(timeout=30))
print(it.close_code)
""")
    printed = must(sandboxed("python3 talk.py", *world.with_secret("--allow-read", library)))
    assert re.fullmatch(f"({SENTINEL}s\n){{2}}1000\n", printed)


def test_the_guest_holds_no_trace_of_it(world, tmp_path):
    script = f"""
        {CURL} {BEARER} -o /tmp/answer https://api.test/echo
        readlink /proc/self/ns/pid; read -r _
    """
    flags = world.with_secret("--egress-log", tmp_path / "log")
    with started("eip", "--sandbox", *flags, "run", "--", "sh", "-ec", script) as host:
        assert traces(host.stdout.readline().strip(), world.secret) == []
    assert world.secret not in (tmp_path / "log").read_text()


def traces(namespace, secret):
    """Where the processes of a PID namespace have the secret: in memory, variables or files."""
    places, secret = {}, secret.encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if str((process / "ns/pid").readlink()) != namespace:
                continue
            maps = (process / "maps").read_text()
            memory = (process / "mem").open("rb", buffering=0)
        except OSError:
            continue
        with memory:
            for start, end in re.findall(r"^(\w+)-(\w+) rw", maps, re.MULTILINE):
                memory.seek(int(start, 16))
                places[process.name, start] = memory.read(int(end, 16) - int(start, 16))
        for folder in ("tmp", "run", ".eip/run"):
            files = (process / "root" / folder).rglob("*")
            places |= {path: path.read_bytes() for path in files if path.is_file()}
    assert any(re.search(SENTINEL.encode(), it) for it in places.values()), "nothing was searched"
    return [place for place, content in places.items() if secret in content]
