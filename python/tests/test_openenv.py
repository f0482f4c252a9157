"""What `openenv init` makes: added, played and served, and driven by OpenEnv's own client."""

import contextlib
import http.server
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import eip
import pytest
from conftest import docker, imported

pytest.importorskip("openenv")
from eip.openenv import ContainerProvider  # noqa: E402
from openenv.core.generic_client import GenericEnvClient  # noqa: E402

BIN = Path(sys.executable).parent
RESET, STATE = '{"type": "reset", "data": {}}\n', '{"type": "state"}\n'
STEP = '{"type": "step", "data": {"message": "hello"}}\n'
# It starts in a moment, where the real one imports for seconds.
SMALL_APP = """
import os
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute

async def episode(socket):
    await socket.accept()
    async for message in socket.iter_json():
        if message["type"] == "step":
            with open(os.environ["STEPS"], "a") as steps:
                steps.write("step\\n")
            print("the last words", flush=True)
            os._exit(9)
        await socket.send_json({"type": "state", "data": {"cwd": os.getcwd()}})

app = Starlette(routes=[Route("/health", lambda _: Response()), WebSocketRoute("/ws", episode)])
"""


def run(*words, input="", code=0):
    done = subprocess.run(["eip", *map(str, words)], input=input, text=True, capture_output=True)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def listed():
    return {row["name"]: row for row in map(json.loads, run("--json", "env", "list").splitlines())}


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", "-C", folder, *identity, *words], check=True, capture_output=True)


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    # With no `uv` to be found, it asks no index for a lock file.
    subprocess.run([BIN / "openenv", "init", "parrot_env"], cwd=folder, env={"PATH": "/nowhere"})
    return folder / "parrot_env"


@pytest.fixture(autouse=True)
def own_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    assert not list(tmp_path.glob("*/eip-openenv-*"))


@pytest.fixture
def parrot(made):
    shutil.copytree(made, "parrot_env")
    assert run("--trust", "env", "add", "./parrot_env").startswith("added parrot from ")


def add_small(source=SMALL_APP, manifest="name: small\napp: small:app\n"):
    folder = Path("small").absolute()
    folder.mkdir(exist_ok=True)
    (folder / "small.py").write_text(source)
    (folder / "openenv.yaml").write_bytes(manifest.encode())
    return run("--trust", "env", "add", folder)


def check_an_episode(client):
    with client.sync() as env:
        env.reset()
        assert env.step({"message": "hello"}).observation["echoed_message"] == "hello"
        assert env.state()["step_count"] == 1


def test_a_folder_becomes_a_name_and_plays(parrot):
    shutil.rmtree("parrot_env")
    assert (listed()["parrot"]["provider"], listed()["parrot"]["version"]) == ("openenv", "0.1.0")
    refused = '{"type": "step", "data": {"tune": 1}}\n'
    lines = f"\ufeff{RESET}\n{STEP}{refused}{STATE}".replace("\n", "\r\n")
    printed = run("openenv", "play", "Parrot-Env", input=lines + '{"type": "close"}\n' + STEP)
    _, stepped, error, state = map(json.loads, printed.splitlines())
    assert stepped["data"]["observation"]["echoed_message"] == "hello"
    assert (error["type"], state["data"]["step_count"]) == ("error", 1)
    assert "use `eip openenv play parrot`" in run("--on", "parrot", "ls", code=2)
    assert run("env", "remove", "parrot") == "removed parrot\n"


def test_info_shows_the_schemas(parrot):
    rows = dict(line.split(None, 1) for line in run("env", "info", "parrot").splitlines())
    assert json.loads(rows["action"])["required"] == ["message"]
    assert "echoed_message" in rows["observation"] and "step_count" in rows["state"]


def test_serve_prints_a_url_for_openenvs_client(parrot):
    with subprocess.Popen(["eip", "openenv", "serve", "parrot"], stdout=-1, text=True) as server:
        try:
            check_an_episode(GenericEnvClient(base_url=server.stdout.readline().strip()))
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 130


def test_the_provider_runs_a_name_as_the_manual_shows(parrot, capsys):
    page = (Path(__file__).parents[2] / "docs/openenv.md").read_text()
    exec(page.split("```python")[1].split("```")[0], {})
    assert "'echoed_message': 'hello'" in capsys.readouterr().out


@pytest.fixture(scope="module")
def parrot_image(made):
    """Laid out as OpenEnv's Dockerfile does it. Its Python is this machine's, by mounts."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(made, "app/env")
        for name in ("/bin", "/lib", "/lib64"):
            archive.add(name, recursive=False)
        temporary = tarfile.TarInfo("tmp")
        temporary.type, temporary.mode = tarfile.DIRTYPE, 0o1777
        archive.addfile(temporary)
    yield from imported(packed.getvalue(), f"ENV PATH={BIN}:/usr/bin")


MOUNTS = [f"{folder}:ro" for folder in sorted({"/usr", sys.prefix, sys.base_prefix})]


def test_the_provider_runs_an_image_and_publishes_no_port(parrot_image):
    def containers():
        return docker("ps", "-aq", f"--filter=ancestor={parrot_image}").split()

    provider = ContainerProvider(mount=MOUNTS)
    with GenericEnvClient.from_docker_image(parrot_image, provider=provider).sync() as env:
        assert docker("port", *containers()) == b""
        env.reset()
        assert env.step({"message": "hi"}).observation["message_length"] == 2
    assert containers() == []


def test_an_image_takes_the_files_from_here(parrot_image):
    add_small()
    mounts = [f"--mount={mount}" for mount in MOUNTS]
    printed = run("openenv", "play", "small", "--image", parrot_image, *mounts, input=STATE)
    assert json.loads(printed)["data"]["cwd"].startswith("/tmp/eip-openenv-")


def test_it_runs_in_a_sandbox_with_no_network():
    add_small()
    reads = [f"--allow-read={folder}" for folder in {sys.prefix, sys.base_prefix}]
    flags = ["--sandbox", "--no-network", *reads, "--var=PATH"]
    assert json.loads(run(*flags, "openenv", "play", "small", input=STATE))["type"] == "state"


def test_a_failed_start_shows_the_end_of_the_log(image):
    add_small("for n in range(99): print('line', n)\nimport absent_module")
    complaint = run("openenv", "play", "small", code=2)
    assert "failed to start (exit code 1)" in complaint and "line 9\n" not in complaint
    assert "\n  line 98\n" in complaint and complaint.endswith("'absent_module'\n")
    with pytest.raises(eip.Error, match="absent_module"):
        ContainerProvider("small").start_container()
    assert "python3: not found" in run("--image", image, "openenv", "play", "small", code=2)

    add_small("import time; time.sleep(600)")
    complaint = run("--start-timeout=1", "openenv", "play", "small", code=2)
    assert "was not ready within 1s" in complaint


def test_a_step_is_not_sent_twice(tmp_path, monkeypatch):
    add_small()
    monkeypatch.setenv("STEPS", str(tmp_path / "steps"))
    complaint = run("openenv", "play", "small", input=STATE + STEP + STEP, code=2)
    assert "line 2: the episode ended with no reply to `step`: it is unknown" in complaint
    assert "exit code 9" in complaint and "the last words" in complaint
    assert (tmp_path / "steps").read_text() == "step\n"
    assert "line 1: a message must be" in run("openenv", "play", "small", input="step\n", code=2)


def test_nothing_is_added_or_run_without_trust(made, tmp_path):
    complaint = run("env", "add", made, code=2)
    assert "RUNS" in complaint and "server.app:app" in complaint and listed() == {}
    add_small()
    [source] = tmp_path.glob("XDG_CONFIG_HOME/**/small.py")
    source.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "has not been trusted" in run("openenv", "play", "small", code=2)
    with pytest.raises(eip.Error, match="has not been trusted"):
        ContainerProvider("small").start_container()
    assert "trusted         no" in run("env", "info", "small") and not (tmp_path / "ran").exists()


def test_a_manifest_is_read_as_people_write_it_and_a_bad_one_is_named():
    add_small(manifest="\ufeff\r\nname: small_env\r\n\r\nversion: 1.5\r\nnew_key: [1]\r\n")
    assert listed()["small"]["version"] == "1.5"
    for manifest, fault in [
        ("name: [", "not YAML"),
        ("", "openenv.yaml"),
        ("port: 70000", "`port`"),
        ("app: server", "`app`"),
        ("name: ../up", "`name`"),
    ]:
        Path("small/openenv.yaml").write_text(manifest)
        assert fault in run("--trust", "env", "add", "./small", code=2)


@contextlib.contextmanager
def git_server(root):
    class Backend(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            request = {
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            env = os.environ | request
            reply = subprocess.check_output(["git", "http-backend"], input=body, env=env)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Backend) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_git_url_and_a_hub_id_are_added(made, tmp_path, monkeypatch):
    space = shutil.copytree(made, tmp_path / "hub/spaces/acme/parrot_env")
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(space, *words)
    with git_server(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        url = f"{hub}/spaces/acme/parrot_env"
        for source in (url, "acme/parrot_env"):
            assert run("--trust", "env", "add", source).startswith(f"added parrot from {url} at ")
    assert json.loads(run("openenv", "play", "parrot", input=RESET))["type"] == "observation"


def test_an_installed_package_is_listed_without_being_imported(made, tmp_path, monkeypatch):
    source = shutil.copytree(made, tmp_path / "source")
    (source / "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [site] = venv.glob("lib/*/site-packages")
    install = ["pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", *install, site, source], check=True)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{venv / 'bin'}:{os.environ['PATH']}")
        assert list(listed()) == ["parrot"] and not (tmp_path / "imported").exists()
        assert listed()["parrot"]["source"] == "the Python package openenv-parrot_env"
        assert "has no uvicorn" in run("openenv", "play", "parrot", code=2)

    monkeypatch.setenv("PYTHONPATH", str(site))
    assert json.loads(run("openenv", "play", "parrot", input=RESET))["type"] == "observation"
    run("--trust", "env", "add", made)
    assert listed()["parrot"]["source"].startswith(str(made))
