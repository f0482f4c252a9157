import subprocess
import sys
import uuid

import eip
import pytest
from conftest import docker

from .needs import containers, framework

framework("deepagents", "langchain_tests")

from deepagents import create_deep_agent
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox
from eip.deepagents import EipSandbox
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_tests import integration_tests

pytestmark = pytest.mark.anyio

RELATIVE = "expects relative paths from glob, and the protocol demands absolute ones"
CONTRADICTIONS = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "expects folders from glob, and the protocol allows only files",
    "test_write_existing_file_fails": "expects write to refuse a file that the protocol overwrites",
}
"""Cases that contradict deepagents' own `BackendProtocol` and `BaseSandbox`."""


@pytest.mark.filterwarnings("ignore:Class-scoped fixture")
class TestSuite(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(autouse=True)
    def contradictions_fail(self, request):
        if reason := CONTRADICTIONS.get(request.node.originalname):
            request.applymarker(
                pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
            )

    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox(debian):
        with EipSandbox(f"docker:{debian}") as sandbox:
            yield sandbox


class DockerExec(BaseSandbox):
    """The baseline: deepagents' own file methods, over `docker exec`."""

    id = "docker-exec"

    def __init__(self, container):
        self.container = container

    def run(self, *words, input=b""):
        command = ["docker", "exec", "-i", self.container, *words]
        return subprocess.run(
            command, input=input, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def execute(self, command, *, timeout=None):
        done = self.run("bash", "-c", command)
        return ExecuteResponse(done.stdout.decode(), done.returncode)

    def upload_files(self, files):
        for path, content in files:
            self.run("tee", path, input=content).check_returncode()
        return [FileUploadResponse(path) for path, _ in files]

    def download_files(self, paths):
        return [FileDownloadResponse(path, self.run("cat", path).stdout) for path in paths]


@pytest.fixture(scope="module")
def baseline(debian):
    container = docker("run", "-d", "--network=none", debian, "sleep", "inf").decode().strip()
    yield DockerExec(container)
    docker("rm", "-f", container)


def test_the_baseline_works(baseline):
    TestSuite().test_glob_recursive_pattern(baseline, "/tmp/works")


@pytest.mark.parametrize("case", CONTRADICTIONS)
def test_what_the_adapter_fails_the_baseline_fails(baseline, case):
    with pytest.raises(AssertionError):
        getattr(TestSuite(), case)(baseline, f"/tmp/{case}")


def test_the_suite_is_the_one_that_the_manual_counts():
    assert sum(name.startswith("test_") for name in dir(TestSuite)) == 86


@pytest.fixture(scope="module")
def bare(worker_image):
    with EipSandbox(f"docker:{worker_image}") as sandbox:
        assert sandbox.execute("command -v python python3").output == ""
        yield sandbox


@pytest.fixture
def folder(bare):
    return bare.box.resolve(uuid.uuid4().hex)


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_agent_uses_each_tool_on_an_image_with_no_python(bare, folder, is_async):
    file = f"{folder}/src/a.sh"
    steps = [
        ("write_file", {"file_path": file, "content": "echo old\n"}, file),
        ("edit_file", {"file_path": file, "old_string": "old", "new_string": "new"}, file),
        ("read_file", {"file_path": file}, "echo new"),
        ("ls", {"path": folder}, f"{folder}/src"),
        ("glob", {"pattern": "*.sh", "path": folder}, file),
        ("grep", {"pattern": "new", "path": folder}, file),
        ("execute", {"command": f"sh {file}"}, "new\n"),
        ("delete", {"file_path": folder}, folder),
    ]
    calls = [AIMessage("", tool_calls=[{"name": n, "args": a, "id": n}]) for n, a, _ in steps]
    agent = create_deep_agent(Scripted(messages=iter([*calls, "done"])), backend=bare)
    start = {"messages": "go"}
    state = await agent.ainvoke(start) if is_async else agent.invoke(start)
    replies = [message for message in state["messages"] if message.type == "tool"]
    for reply, (_, _, expected) in zip(replies, steps, strict=True):
        assert reply.status == "success" and expected in reply.text, reply
    assert not bare.box.exists(folder)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.py", ["a.py", "link.py", "src/b.py", ".hidden/c.py"]),
        ("**/*.py", ["a.py", "link.py", "src/b.py"]),
        ("/*.py", ["a.py", "link.py"]),
        ("src/*.{py,txt}", ["src/b.py", "src/d.txt"]),
        (".*", [".env"]),
        ("?.tx[st]", ["src/d.txt"]),
        ("src", []),
    ],
)
def test_glob_keeps_the_protocols_rules(bare, folder, pattern, names):
    files = ["a.py", "src/b.py", ".hidden/c.py", "src/d.txt", ".env"]
    bare.upload_files([(f"{folder}/{name}", b"") for name in files])
    bare.execute(f"ln -s a.py {folder}/link.py")
    found = {match["path"] for match in bare.glob(pattern, folder).matches}
    assert found == {f"{folder}/{name}" for name in names}


def test_a_search_says_when_it_is_not_whole(bare, folder):
    bare.upload_files([(f"{folder}/{name}", b"x\n") for name in ("a", "b", ".git/c", "shut/d")])
    bare.execute(f"chmod 0 {folder}/shut")
    assert bare.glob("*", folder).truncation_reason == "unreadable"
    assert bare.grep("x", folder, max_count=1).truncated
    whole = bare.grep("x", folder, max_count=2)
    assert [match["path"] for match in whole.matches] == [f"{folder}/a", f"{folder}/b"]
    assert "../" in bare.glob("../*", folder).error


def test_an_edit_keeps_crlf(bare, folder):
    bare.write(f"{folder}/a", "one\r\ntwo\r\n")
    assert bare.read(f"{folder}/a").file_data["content"] == "one\ntwo"
    assert bare.edit(f"{folder}/a", "one\ntwo", "1\n2").occurrences == 1
    assert bare.box.read(f"{folder}/a") == b"1\r\n2\r\n"


def test_a_page_that_is_cut_leads_to_the_next_line(bare, folder):
    bare.write(f"{folder}/a", ("x" * 200_000 + "\n") * 3)
    page = bare.read(f"{folder}/a")
    assert (page.next_offset, page.total_lines) == (2, 3)
    assert "truncated" in page.file_data["content"]


def test_a_command_tells_of_its_limits(bare):
    late = bare.execute("sleep 600", timeout=1)
    assert late.exit_code == 124 and "killed after 1 s" in late.output
    flood = bare.execute("head -c 11000000 /dev/zero; echo end >&2")
    assert flood.truncated and flood.output.endswith("end\n")


def test_a_spec_goes_with_its_sandbox_and_a_box_stays(image, box):
    with EipSandbox({"provider_key": "docker", "configuration": {"image": image}}):
        assert len(containers(image)) == 1
    assert containers(image) == []
    with EipSandbox(box) as sandbox:
        sandbox.write("a", "kept")
    assert box.read("a") == b"kept"
    with pytest.raises(eip.InvalidInput, match="entered already"):
        EipSandbox(box, cwd="/")


def test_a_spec_that_is_never_closed_goes_at_exit(image):
    spec = {"provider_key": "docker", "configuration": {"image": image}}
    program = f"import eip._adapting as a, asyncio; asyncio.run(a.Lease({spec}, {{}}).enter())"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert containers(image) == []
