import json
import subprocess
import sysconfig
from pathlib import Path

import eip
import pytest
from conftest import docker

from .needs import containers, framework

framework("harbor")

from eip.harbor import EipEnvironment
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

pytestmark = pytest.mark.anyio

VERIFIER = """#!/bin/sh
[ "$(cat answer)" = 42 ] && reward=1 || reward=0
echo $reward > /logs/verifier/reward.txt
"""


def write_task(folder, solution, settings="", **environment):
    files = {
        "instruction.md": "Double the number in `given`, and put it in `answer`.",
        "task.toml": f"[environment]\n{settings}\n",
        "solution/solve.sh": f"#!/bin/sh\n{solution}\n",
        "tests/test.sh": VERIFIER,
        "environment/given": "21",
        **{f"environment/{name}": content for name, content in environment.items()},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def test_the_oracle_is_rewarded_for_a_right_solution_only(debian, built, tmp_path):
    right, wrong = "echo $(($(cat given) * 2)) > answer", "echo 41 > answer"
    dockerfile = f"{built}WORKDIR /app\nCOPY given .\n"
    write_task(tmp_path / "tasks/built", right, "cpus = 1\nmemory_mb = 256", Dockerfile=dockerfile)
    write_task(tmp_path / "tasks/prebuilt", right, f'docker_image = "{debian}"')
    write_task(tmp_path / "tasks/wrong", wrong, f'docker_image = "{debian}"')
    harbor = Path(sysconfig.get_path("scripts"), "harbor")
    line = "run --path tasks --agent oracle --env eip.harbor:EipEnvironment"
    assert f"harbor {line}" in (Path(__file__).parents[3] / "docs/frameworks.md").read_text()
    before = containers(debian)
    subprocess.run([harbor, *line.split()], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    trials = [json.loads(file.read_text()) for file in tmp_path.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 3
    rewards = {it["task_name"]: it["verifier_result"]["rewards"]["reward"] for it in trials}
    assert rewards == {"built": 1, "prebuilt": 1, "wrong": 0}
    assert containers(debian) == before


@pytest.fixture
def environment(tmp_path):
    def make(settings=None, **more):
        config = EnvironmentConfig(**settings or {})
        (tmp_path / "environment").mkdir(exist_ok=True)
        paths = TrialPaths(tmp_path / "trial")
        return EipEnvironment(tmp_path / "environment", "task", "one", paths, config, **more)

    return make


NO_NETWORK = NetworkPolicy(network_mode="no-network")


async def test_the_tasks_limits_and_variables_are_honoured(environment, worker_image):
    settings = {"docker_image": worker_image, "cpus": 0.5, "memory_mb": 256, "env": {"A": "set"}}
    started = environment(settings | {"workdir": "/made"}, network_policy=NO_NETWORK)
    await started.start(force_build=False)
    [host] = [it["HostConfig"] for it in json.loads(docker("inspect", *containers(worker_image)))]
    assert (host["NanoCpus"], host["Memory"]) == (500_000_000, 256 << 20)
    done = await started.exec("echo $A $PWD $(id -un) $(ls /sys/class/net)")
    assert done.stdout == "set /made worker lo\n"
    with pytest.raises(RuntimeError, match="timed out"):
        await started.exec("sleep 600", timeout_sec=1)
    await started.stop(delete=True)
    assert containers(worker_image) == []


async def test_files_are_copied_as_root_into_new_folders(environment, worker_image, tmp_path):
    started = environment(target=f"docker:{worker_image}", env={"A": "an option"})
    await started.start(force_build=False)
    (tmp_path / "a").write_text("#!/bin/sh\necho $A")
    (tmp_path / "a").chmod(0o755)
    await started.upload_file(tmp_path / "a", "/new/folder/a")
    assert (await started.exec("/new/folder/a")).stdout == "an option\n"
    await started.download_file("/new/folder/a", tmp_path / "one/more/a")
    await started.download_dir("/new", tmp_path / "two/more")
    await started.upload_dir(tmp_path / "two", "/other/place")
    assert await started.is_file("/other/place/more/folder/a")
    assert (tmp_path / "one/more/a").read_text() == (tmp_path / "a").read_text()
    await started.stop(delete=True)


async def test_trials_take_turns_in_a_box_and_find_no_earlier_reward(environment, image):
    logs = [{"type": "bind", "source": "/unused", "target": "/logs/verifier"}]
    with eip.enter(f"docker:{image}") as box:
        first, second = (environment(target=box, auto_mounts=logs) for _ in range(2))
        await first.start(force_build=False)
        box.write("/logs/verifier/reward.txt", "1")
        with pytest.raises(eip.InvalidInput, match="another trial"):
            await second.start(force_build=False)
        await first.stop(delete=True)
        await second.start(force_build=False)
        await second.stop(delete=True)
        assert box.list("/logs/verifier") == []


IMAGE = {"docker_image": "any"}
ALLOWLIST = NetworkPolicy(network_mode="allowlist", allowed_hosts=["example.com"])


@pytest.mark.parametrize(
    ("settings", "more", "why"),
    [
        ({}, {}, "no environment definition"),
        (IMAGE | {"gpus": 1}, {}, "GPU"),
        (IMAGE, {"network_policy": ALLOWLIST}, "allowlist"),
        (IMAGE, {"mounts": [{"type": "bind", "source": "/a", "target": "/a"}]}, "mounts"),
        (IMAGE, {"tagret": "local"}, "tagret"),
        ({"memory_mb": 256}, {"target": "ssh://any"}, "--memory ignore"),
        ({}, {"target": "ssh://any", "network_policy": NO_NETWORK}, "no-network"),
    ],
)
def test_what_cannot_be_honoured_is_refused(environment, settings, more, why):
    with pytest.raises(Exception, match=why):
        environment(settings, **more)


def test_a_compose_task_is_refused(environment, tmp_path):
    write_task(tmp_path, "", **{"docker-compose.yaml": "services: {}"})
    with pytest.raises(eip.Unsupported, match="cannot start the services of"):
        environment(IMAGE)
