"""The same settings in a manifest."""

import re
import subprocess
from pathlib import Path

import pytest
from conftest import BUILT
from rig import BEARER, CURL, eip, must, started
from test_secrets import SENTINEL, traces

RUN = ["--trust", "--on", "box", "run", "--"]


def describe(provider, rest):
    Path(".eip/environments").mkdir(parents=True)
    text = f'manifest_version = 1\nprovider = "{provider}"\n{rest}'
    Path(".eip/environments/box.toml").write_text(text)


def describe_sandbox(egress, more=""):
    rest = f"""
        backend.executable = "{BUILT.absolute()}/envd"
        [configuration]
        workspace.path = "{Path.cwd()}"
        trusted_executable_roots = ["/usr/bin"]
        {more}
        [configuration.egress]
        {egress}
    """
    describe("local_envd", rest)


def test_a_sandbox_of_local_envd_has_rules_secrets_and_notices(world, tmp_path):
    describe_sandbox(f"""
        allow_hosts = ["api.test", "db.test:80"]
        secrets = ["API_KEY@api.test"]
        resolve = ["db.test=127.0.0.1"]
        ca_file = "{world.ca}"
        log = "{tmp_path}/log"
    """)
    assert "SENDS it to" in eip(*RUN[1:], "true", stdin=subprocess.DEVNULL).stderr
    done = eip(*RUN, "sh", "-c", f"{CURL} db.test/open; ! {CURL} other.test/open")
    assert must(done) == "open" and done.stderr.count("blocked other.test") == 1
    assert '"host":"other.test"' in (tmp_path / "log").read_text()
    script = f"{CURL} {BEARER} https://api.test/echo; echo; readlink /proc/self/ns/pid; read -r _"
    with started("eip", *RUN, "sh", "-ec", script) as host:
        assert re.fullmatch(f"Bearer {SENTINEL} over 2.0\n", host.stdout.readline())
        assert traces(host.stdout.readline().strip(), world.secret) == []


@pytest.mark.parametrize(
    ("egress", "more", "told"),
    [
        ("", 'execution_network = "deny"', "cannot go with"),
        ('log = "log"', "", "must be absolute"),
        ('allow_hosts = ["https://a.test"]', "", "write HOST or HOST:PORT"),
        ('secrets = ["ABSENT_KEY@a.test"]', "", "set the variable ABSENT_KEY"),
    ],
)
def test_what_a_sandbox_cannot_enforce_is_refused(egress, more, told):
    describe_sandbox(egress, more)
    done = eip(*RUN, "touch", "ran")
    assert done.returncode == 125 and told in done.stderr and not Path("ran").exists()


@pytest.mark.parametrize(
    "provider", ["direct-local", "e2b", "kubernetes", "command", "local_envd", "http_envd"]
)
def test_a_provider_that_cannot_enforce_it_refuses_it(provider):
    describe(provider, "[configuration.egress]\nsecrets = []")
    done = eip(*RUN, "true")
    assert done.returncode == 125 and "egress" in done.stderr
