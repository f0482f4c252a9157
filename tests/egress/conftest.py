"""A small Internet on the loopback of a namespace that `run` has made."""

import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

import pytest

BUILT = Path(os.environ.get("EIP_BUILT", Path(__file__).parents[2] / "target/debug"))
HOSTS = {
    "localhost": "127.0.0.1",
    "api.test": "11.0.0.1",
    "other.test": "11.0.0.2",
    "deep.cdn.test": "11.0.0.3",
    # A public address of this machine.
    "own.test": "11.0.1.1",
    "private.test": "10.0.0.5",
    "link.test": "169.254.7.7",
    "loop.test": "127.0.0.1",
    "mapped.test": "::ffff:127.0.0.1",
    "made-up.test": "198.18.0.7",
    "made-up.internal": "198.18.0.8",
}


def sh(script, **more):
    return subprocess.run(["sh", "-ec", script], check=True, capture_output=True, text=True, **more)


class World:
    def __init__(self, folder):
        self.folder, self.www, self.ca = folder, folder / "www", folder / "ca.pem"
        self.secret = "sk-" + secrets.token_hex(20)
        self.dns = socket.socket(type=socket.SOCK_DGRAM)
        self.dns.bind(("127.0.0.1", 53))
        self.dns.setblocking(False)

    def seen(self):
        """What the servers and the DNS server have got since the last call."""
        lines = [json.loads(line) for line in (self.folder / "seen").read_text().splitlines()]
        (self.folder / "seen").write_text("")
        while True:
            try:
                lines.append({"query": self.dns.recv(512)})
            except BlockingIOError:
                return lines

    def with_secret(self, *more):
        return ["--ca-file", self.ca, "--secret", "API_KEY@api.test", *more]


@pytest.fixture(scope="session")
def internet(tmp_path_factory):
    own, parents = (Path(f"/proc/{pid}/ns") for pid in (os.getpid(), os.getppid()))
    is_shared = any(
        (own / kind).readlink() == (parents / kind).readlink() for kind in ("net", "mnt")
    )
    if is_shared or sh("ip -o link show up").stdout:
        pytest.exit("start these tests with tests/egress/run")
    folder = tmp_path_factory.mktemp("internet")
    (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in HOSTS.items()))
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    names = ",".join(f"DNS:{name}" for name in HOSTS)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    sh(
        f"""
        ip link set lo up
        ip address add 11.0.1.1/32 dev lo
        for range in 11.0.0.0/24 10.0.0.5 169.254.7.7 198.18.0.0/24; do
            ip route add local $range dev lo
        done
        mount --bind hosts /etc/hosts
        mount --bind resolv.conf /etc/resolv.conf
        mkdir www; touch seen
        {new} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {new} -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
            -addext subjectAltName={names} -addext basicConstraints=CA:FALSE
        """,
        cwd=folder,
    )
    world = World(folder)
    with subprocess.Popen(
        ["node", Path(__file__).with_name("server.js"), folder],
        env=os.environ | {"SECRET": world.secret},
        stdout=subprocess.PIPE,
    ) as server:
        assert server.stdout.readline() == b"ready\n"
        yield world
        server.kill()


@pytest.fixture(autouse=True)
def world(internet, tmp_path, monkeypatch):
    """Each test works in an empty folder, with the secret in API_KEY."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("EIP_TARGET"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("API_KEY", internet.secret)
    monkeypatch.setenv("PATH", f"{BUILT}:/usr/local/bin:/usr/bin:/bin:{os.environ['PATH']}")
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    internet.seen()
    return internet
