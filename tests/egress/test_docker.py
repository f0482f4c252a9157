"""A container whose only network is a gateway on this machine."""

import re
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from conftest import sh
from rig import BEARER, CURL, eip, must, started
from test_secrets import SENTINEL, traces


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Busybox and this machine's curl."""
    root, name = tmp_path_factory.mktemp("image"), f"eip-egress-test:{uuid.uuid4().hex[:12]}"
    for path in [
        "/bin/busybox",
        "/usr/bin/curl",
        *re.findall(r"/\S+", sh("ldd /usr/bin/curl").stdout),
    ]:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    sh(
        f"""
        for name in $(bin/busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
        mkdir -m 1777 tmp; tar c . | docker import --change 'USER 1000' - {name}
        """,
        cwd=root,
    )
    yield name
    for container in sh(f"docker ps -aq --filter ancestor={name}").stdout.split():
        subprocess.run(["docker", "rm", "-fv", container], capture_output=True)
    sh(f"docker rmi {name}")


def test_the_secret_works_and_never_enters(world, image):
    script = f"""
        {CURL} {BEARER} -o /tmp/answer https://api.test/echo; cat /tmp/answer; echo
        {CURL} {BEARER} https://api.test/large | wc -c
        readlink /proc/self/ns/pid; read -r _
    """
    flags = world.with_secret("--allow-host", "api.test")
    with started(
        "eip", "--on", f"docker:{image}", *flags, "run", "--", "sh", "-ec", script
    ) as host:
        assert re.fullmatch(f"Bearer {SENTINEL} over 2.0\n", host.stdout.readline())
        assert int(host.stdout.readline()) == (4 << 20) + len(world.secret)
        assert traces(host.stdout.readline().strip(), world.secret) == []
        details = sh(f"docker inspect $(docker ps -q --filter ancestor={image})").stdout
        assert '"NetworkMode": "none"' in details and world.secret not in details


def test_only_what_is_allowed_is_reached(world, image):
    flags = ["--allow-host", "*.test:80", "--allow-host", "localhost:2222"]
    script = f"""
        {CURL} api.test/open; echo | nc 127.0.0.1 2222 | head -n 1
        for place in private.test api.test:443 denied.example 11.0.0.1; do
            ! {CURL} $place/open || exit 9
        done
    """
    done = eip("--on", f"docker:{image}", *flags, "run", "--no-stdin", "--", "sh", "-ec", script)
    assert must(done) == "openhello\n"
    assert "--allow-host denied.example:80 would allow it" in done.stderr
    assert [it.get("connection") for it in world.seen() if "path" not in it] == [
        "11.0.0.1",
        "127.0.0.1",
    ]


def test_what_never_reaches_the_gateway_is_told_too(image):
    def told(script):
        flags = ["--on", f"docker:{image}", "--allow-host", "api.test"]
        done = eip(*flags, "run", "--no-stdin", "--", "sh", "-c", script)
        return [line for line in done.stderr.splitlines() if line.startswith("eip: ")]

    assert told(f"{CURL} api.test/open; {CURL} 127.0.0.1:81") == []
    port, address = told(f"{CURL} api.test:2222; {CURL} 11.0.0.1")
    assert "blocked api.test" in port and "--allow-host api.test:PORT would allow" in port
    assert "blocked an address" in address and "--resolve NAME=ADDRESS" in address
    [name] = told("nslookup denied.example")
    assert "--allow-host denied.example would allow it" in name


def test_a_manifests_rules_change_without_a_new_container(world, image):
    def describe():
        Path(".eip/environments").mkdir(parents=True, exist_ok=True)
        Path(".eip/environments/box.toml").write_text(f"""
            manifest_version = 1
            provider = "docker"
            [configuration]
            image = "{image}"
            pids_limit = 200
            init_script = "curl -sS api.test/open > /tmp/made"
            [configuration.egress]
            allow_hosts = ["api.test"]
            secrets = ["API_KEY@api.test"]
            ca_file = "{world.ca}"
        """)

    box = ["--trust", "--on", "box", "run", "--"]
    echo = ["sh", "-c", f"{CURL} -f {BEARER} https://api.test/echo"]
    describe()
    assert "SENDS it to" in eip("--on", "box", "run", "--", "true", stdin=subprocess.DEVNULL).stderr
    assert "over 2.0" in must(eip(*box, *echo))
    with started("eip", *box, "sh", "-c", "echo up; read -r _") as first:
        assert first.stdout.readline() == "up\n"
        second = eip(*box, *echo)
        assert "over 2.0" in must(second) and "another host" in second.stderr
    manifest = Path(".eip/environments/box.toml")
    manifest.write_text(manifest.read_text().replace('["api.test"]', '["api.test", "other.test"]'))
    assert must(eip(*box, "sh", "-c", f"cat /tmp/made; {CURL} other.test/open")) == "openopen"
    must(eip("env", "destroy", "box", "--yes"))


@pytest.mark.parametrize("form", ["{}", "stdio:eip --on {} stdio"], ids=["direct", "relayed"])
def test_a_reverse_forward_leads_to_this_machine(image, form):
    name = f"eip-egress-test-{uuid.uuid4().hex[:12]}"
    sh(f"docker run -d --network none --pids-limit 200 --name {name} {image} sleep 600")
    on = form.format(f"container:{name}")
    with started("eip", "--on", on, "forward", "--reverse", "80:8080") as forward:
        assert "leads to localhost:80" in forward.stdout.readline()
        assert sh(f"docker exec {name} {CURL} localhost:8080/open").stdout == "open"
        taken = eip("--on", f"container:{name}", "forward", "--reverse", "80:8080")
        assert taken.returncode != 0 and "cannot listen on port 8080" in taken.stderr
    sh(f"docker rm -fv {name}")
