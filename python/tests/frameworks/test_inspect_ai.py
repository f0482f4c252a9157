import subprocess
import sys

import eip
import pytest

from .needs import containers, framework

framework("inspect_ai")

from eip.inspect_ai import EipSandbox, sandbox_for
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, sandbox
from inspect_ai.util._sandbox import self_check

pytestmark = pytest.mark.anyio


# Its event loop must end before an evaluation starts one.
@pytest.fixture(scope="class")
async def sandbox_env(debian):
    environments = await EipSandbox.sample_init("checks", f"docker:{debian}", {})
    yield environments["default"]
    await EipSandbox.sample_cleanup("checks", f"docker:{debian}", environments, False)


class TestSelfChecks:
    @pytest.mark.parametrize("check", self_check.__all__)
    async def test_one(self, sandbox_env, check):
        await getattr(self_check, check)(sandbox_env)


def test_the_suite_is_the_one_that_the_manual_counts():
    assert len(self_check.__all__) == 50


async def test_faults_become_inspects(box):
    environment = EipSandbox(box.aio)
    assert (await environment.exec(["absent"])).returncode == 127
    with pytest.raises(OutputLimitExceededError):
        await environment.exec(["head", "-c", "11M", "/dev/zero"])
    box.close()
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Inspect looks for a task's files in the current folder."""
    monkeypatch.chdir(tmp_path)


def counted(output):
    """Without a usage, the mock model would download a tokenizer."""
    output.usage = ModelUsage()
    return output


def test_an_evaluation_has_its_samples_files_and_setup(debian):
    outputs = [
        ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat in/given made"}),
        ModelOutput.from_content("mockllm", "done"),
    ]
    task = Task(
        dataset=[Sample("go", files={"in/given": "a file, "}, setup="printf 'and a setup' > made")],
        solver=[use_tools(bash()), generate()],
        sandbox=("eip", f"docker:{debian}"),
    )
    [log] = eval(task, model=get_model("mockllm/model", custom_outputs=map(counted, outputs)))
    assert log.status == "success", log.error
    assert log.samples[0].messages[-2].text == "a file, and a setup"
    assert log.samples[0].messages[-2].error is None


@solver
def running(script):
    async def solve(state, generate):
        done = await sandbox().exec(["sh", "-c", script])
        state.output.completion = done.stdout + done.stderr
        return state

    return solve


def evaluate(script, sandbox, samples=1, **more):
    dataset = [Sample("go", files={"number": str(number)}) for number in range(samples)]
    task = Task(dataset=dataset, solver=running(script), sandbox=sandbox)
    [log] = eval(task, model="mockllm/model", **more)
    return log


def printed(log):
    assert log.status == "success", log.error
    return [sample.output.completion for sample in log.samples]


def test_samples_in_one_box_have_a_folder_each(box):
    log = evaluate("cat number; ls -A", sandbox_for(box), samples=2)
    assert printed(log) == ["0number\n", "1number\n"]
    assert [entry.name for entry in box.list() if entry.name.startswith("inspect-")] == []


def test_a_spec_is_made_for_each_sample_and_its_secrets_are_not_logged(image):
    spec = {"provider_key": "docker", "configuration": {"image": image}}
    log = evaluate("cat number; echo ${#KEY}", sandbox_for(spec, env={"KEY": "hunter2"}), samples=2)
    assert printed(log) == ["07\n", "17\n"]
    assert containers(image) == []
    saved = read_eval_log(log.location)
    assert image in saved.model_dump_json() and "hunter2" not in saved.model_dump_json()
    with pytest.raises(eip.InvalidInput, match="a log does not hold the sandbox's env"):
        saved.eval.sandbox.config.arguments()


def test_a_dockerfile_is_built_and_has_no_network(built, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"{built}WORKDIR /task\n")
    assert printed(evaluate("pwd; ls /sys/class/net", "eip")) == ["/task\nlo\n"]


def refusal(sandbox):
    try:
        return evaluate("true", sandbox).error.message
    except eip.Error as error:
        return str(error)


def test_a_task_needs_a_target_and_cannot_have_compose(tmp_path):
    assert "name a target" in refusal("eip")
    (tmp_path / "compose.yaml").write_text("services: {default: {image: any}}")
    assert "cannot start Compose services" in refusal("eip")


TASK = """
import os, signal
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def interrupted():
    async def solve(state, generate):
        await sandbox().exec(["true"])
        os.kill(os.getpid(), signal.SIGINT)
        await sandbox().exec(["sleep", "600"])
    return solve

@task
def slow():
    return Task([Sample("go")], solver=interrupted(), sandbox=("eip", "docker:IMAGE"))
"""


def test_the_entry_point_a_warning_of_an_unused_dockerfile_and_an_interrupt(image, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/slow.py").write_text(TASK.replace("IMAGE", image))
    (tmp_path / "task/Dockerfile").touch()
    # It leaves at once, so that it is the adapter which has cleaned up, and not the exit.
    program = """
import inspect_ai, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    inspect_ai.eval("task/slow.py", model="mockllm/model", log_dir="logs")
finally:
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    [log] = map(read_eval_log, tmp_path.glob("logs/*.eval"))
    assert log.status == "cancelled"
    assert containers(image) == []
    [warning] = [it.message.message for it in log.samples[0].events if it.event == "logger"]
    assert f"{tmp_path}/task/Dockerfile is not used" in warning
