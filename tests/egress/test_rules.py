"""Where a sandbox may connect, and what it is told."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest
from conftest import BUILT
from rig import CURL, eip, must, sandboxed, started

INSIDE = ["10.0.0.5", "169.254.7.7", "11.0.1.1", "127.0.0.1", "127.64.0.1"]
INSIDE += ["private.test", "link.test", "own.test", "loop.test", "mapped.test", "localhost"]


def test_a_plain_sandbox_reaches_public_names_and_addresses_on_any_port(world):
    script = f"""
        {CURL} http://api.test/open; {CURL} http://11.0.0.2/open; {CURL} https://api.test:8443/open
        getent ahostsv4 api.test > /dev/null
        python3 -c 'import socket; print(socket.create_connection(("other.test", 2222)).recv(5))'
    """
    done = sandboxed(script, "--ca-file", world.ca)
    assert (must(done), done.stderr) == ("openopenopenb'hello'\n", "")


@pytest.mark.parametrize("flags", [[], ["--allow-host", "api.test", "--egress-record-only"]])
def test_nothing_inside_is_reached_unasked(world, flags):
    script = "".join(f"! {CURL} http://{host}/open || exit 9\n" for host in INSIDE)
    assert must(sandboxed(script, *flags)) == ""
    assert world.seen() == []


@pytest.mark.parametrize("host", [host for host in INSIDE if host != "127.64.0.1"])
def test_the_flag_that_is_named_allows_it(host):
    script = f"{CURL} http://{host}/open"
    advice = sandboxed(script).stderr.split("eip: ")[-1].split("; ")[-1].split(" would ")[0]
    assert must(sandboxed(f"{script}; {CURL} http://api.test/open", *shlex.split(advice))) == (
        "openopen"
    )


def test_a_list_allows_only_its_hosts_and_ports(world):
    flags = ["--allow-host", "api.test:80", "--allow-host", "*.cdn.test"]
    script = f"{CURL} http://api.test/open http://deep.cdn.test/open"
    assert must(sandboxed(script, *flags)) == "openopen"
    world.seen()
    for place, flag in [
        ("api.test:2222", "api.test:2222"),
        ("unknown.test", "unknown.test"),
        ("cdn.test", "cdn.test"),
        ("11.0.0.1", "11.0.0.1:80"),
    ]:
        done = sandboxed(f"{CURL} http://{place}/open", *flags)
        assert done.returncode != 0 and f"; --allow-host {flag} would allow it" in done.stderr
    assert world.seen() == [], "a denied name caused a query or a connection"


def test_a_pin_opens_only_the_port_that_is_named(world):
    flags = ["--allow-host", "*", "--allow-host", "db.test:80", "--resolve", "db.test=127.0.0.1"]
    assert must(sandboxed(f"{CURL} http://db.test/open", *flags)) == "open"
    world.seen()
    assert sandboxed(f"{CURL} http://db.test:2222", *flags).returncode != 0
    assert world.seen() == []


def test_the_hello_must_name_the_allowed_host(world):
    flags = ["--allow-host", "api.test", "--ca-file", world.ca]
    assert must(sandboxed(f"{CURL} https://api.test/open", *flags)) == "open"
    world.seen()
    done = sandboxed(f"{CURL} --connect-to ::api.test: https://other.test/open", *flags)
    assert done.returncode != 0 and "does not name that host" in done.stderr
    assert not any("path" in line for line in world.seen())


def test_udp_goes_nowhere(world):
    script = """python3 -c 'import socket
for to in "127.0.0.1", "11.0.0.1": socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", (to, 53))'"""
    must(sandboxed(script))
    assert world.seen() == []


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("http://unknown.test", "unknown.test:80: the name does not resolve"),
        ("http://other.test:81", "other.test:81: connection refused"),
        ("https://api.test:81", "api.test:81: connection refused"),
    ],
)
def test_a_server_that_cannot_be_reached_is_a_502_with_the_cause(world, url, told):
    script = f"head -c 900000 /dev/zero | {CURL} --data-binary @- -w %{{http_code}} {url}"
    done = sandboxed(script, *world.with_secret())
    assert must(done).lower() == f"the gateway: cannot reach {told}\n502"
    assert f"eip: cannot reach {told}" in done.stderr.lower()


def test_where_no_502_fits_a_failure_is_a_reset(world):
    script = f"""
        ! {CURL} https://other.test:81 || exit 9; ! {CURL} localhost:81 || exit 9
        python3 -c 'import socket; socket.create_connection(("other.test", 81)).recv(1)'
    """
    done = sandboxed(script, *world.with_secret("--allow-host=*", "--allow-host=localhost:81"))
    assert done.stdout == "" and "ConnectionResetError" in done.stderr


@pytest.mark.parametrize("rule", ["127.0.0.5:80", "127.0.0.4/30:80"])
def test_any_address_of_the_loopback_can_be_allowed(world, rule):
    script = f"{CURL} 127.0.0.5/open; ! {CURL} 127.0.0.1/open 127.0.0.8/open 127.0.0.5:2222"
    assert must(sandboxed(script, "--allow-host", rule)) == "open"
    assert [it["connection"] for it in world.seen() if "connection" in it] == ["127.0.0.5"]


def test_the_loopback_of_ipv6_is_reached_as_localhost():
    with socket.create_server(("::1", 8002), family=socket.AF_INET6) as server:
        server.settimeout(60)
        with started(
            "eip", "--sandbox", "--allow-host=[::1]:8002", "run", "curl", "localhost:8002"
        ):
            assert server.accept()[0].recv(4) == b"GET "


def test_the_log_has_each_decision_and_recording_blocks_no_public_host(tmp_path):
    log = tmp_path / "log"
    flags = ["--allow-host", "api.test", "--egress-record-only", "--egress-log", log]
    done = sandboxed(f"{CURL} api.test/open other.test/open; ! {CURL} 10.0.0.5/open", *flags)
    assert must(done) == "openopen" and "would block other.test:80" in done.stderr
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(it["egress_version"], it["decision"], it["host"], it["port"]) for it in lines] == [
        (1, "allowed", "api.test", 80),
        (1, "would_block", "other.test", 80),
        (1, "blocked", "10.0.0.5", 80),
    ]


def test_a_model_is_told_each_time():
    with started("eip", "--sandbox", "--allow-host", "api.test", "mcp") as server:

        def ask(method, **params):
            print(
                json.dumps(dict(jsonrpc="2.0", id=1, method=method, params=params)),
                file=server.stdin,
            )
            return server.stdout.readline()

        client = {"name": "test", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=server.stdin)
        for host, is_told in [("other.test", True), ("api.test", False), ("other.test", True)]:
            reply = ask("tools/call", name="bash", arguments={"command": f"{CURL} {host}/open"})
            assert ("--allow-host other.test would allow it" in reply) == is_told, reply


def test_forward_reaches_a_server_in_a_running_sandbox():
    Path("page").write_text("inside")
    serve = ["python3", "-um", "http.server", "8000", "--bind", "127.0.0.1"]
    with (
        started("eip", "--sandbox", "run", "--", *serve) as server,
        started("eip", "--sandbox", "forward", "8001:8000") as forward,
    ):
        assert "Serving" in server.stdout.readline() and "leads" in forward.stdout.readline()
        assert urllib.request.urlopen("http://127.0.0.1:8001/page").read() == b"inside"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", 8000))


def test_a_host_behind_a_relay_has_the_same_rules():
    run = ["run", "--", "sh", "-c", f"{CURL} other.test/open; {CURL} api.test/open"]
    assert must(eip("--on", "stdio:eip --sandbox --allow-host api.test stdio", *run)) == "open"


def test_without_its_gateway_a_guest_has_no_network(world):
    """The guest ends with `eip`, so this holds on to its namespace."""
    script = f"{CURL} api.test/open; echo; readlink /proc/self/ns/net; exec sleep 600"
    with started("eip", "--sandbox", "run", "--", "sh", "-c", script) as host:
        assert host.stdout.readline() == "open\n"
        name = host.stdout.readline().strip()

        def is_inside(link):
            try:
                return os.readlink(link) == name
            except OSError:
                return False

        inside = os.open(next(filter(is_inside, Path("/proc").glob("[0-9]*/ns/net"))), os.O_RDONLY)
        enter = ["nsenter", f"--net=/proc/{os.getpid()}/fd/{inside}"]
        reach = [*enter, *CURL.split(), "11.0.0.1/open"]
        assert subprocess.run(reach, capture_output=True).stdout == b"open"
        host.send_signal(signal.SIGKILL)
        host.wait()
    world.seen()
    assert subprocess.run(reach, capture_output=True).returncode == 7
    assert world.seen() == []
    os.close(inside)


def test_it_needs_no_root_and_no_other_program(world):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(BUILT / "eip", folder)
        shutil.copy(world.ca, folder)
        for name in ("", "home", "work"):
            Path(folder, name).mkdir(exist_ok=True)
            os.chown(Path(folder, name), 65534, 65534)
        flags = ["--sandbox", "--ca-file", "../ca.pem", "--secret", "API_KEY@api.test"]
        script = f'/usr/bin/{CURL} -H "Authorization: $API_KEY" https://api.test/echo'
        done = subprocess.run(
            [f"{folder}/eip", *flags, "run", "--", "/bin/sh", "-c", script],
            env={"HOME": f"{folder}/home", "PATH": "/nowhere", "API_KEY": world.secret},
            cwd=f"{folder}/work",
            user=65534,
            group=65534,
            extra_groups=[],
            capture_output=True,
            text=True,
        )
    assert must(done).endswith("_API_KEY over 2.0")


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--allow-host a.test", "need a gateway"),
        ("--sandbox --no-network --allow-host a.test", "need a gateway"),
        ("--on ssh://a.test --secret API_KEY@a.test", "need a gateway"),
        ("--sandbox --allow-host https://a.test", "write HOST or HOST:PORT"),
        ("--sandbox --allow-host localhost", "name a port"),
        ("--sandbox --allow-host 127.0.0.5", "name a port"),
        ("--sandbox --allow-host a.test --secret API_KEY@b.test", "add --allow-host b.test"),
        ("--sandbox --secret API_KEY@*.test", "exact name"),
        ("--sandbox --secret ABSENT_KEY@a.test", "set the variable ABSENT_KEY"),
        ("--sandbox --secret JBSWY3DPEHPK3PXP@a.test", "set the variable that it names"),
        ("--sandbox --secret API_KEY=hunter2@a.test", "NAME@HOST"),
        ("--sandbox --resolve a.test", "HOST=ADDRESS"),
    ],
)
def test_what_cannot_be_enforced_is_refused(flags, told):
    done = eip(*flags.split(), "run", "--", "touch", "ran")
    assert done.returncode == 125 and told in done.stderr and "hunter2" not in done.stderr
    assert not Path("ran").exists()
