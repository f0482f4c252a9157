"""`eip-conformance --client` on the published client: as it is, and used carelessly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from launch import ENVD

SOURCE = Path(__file__).with_name("tasks.py").read_text()
PERFORM = """                answer["ok"] = await perform(session, task)
"""


def on_error(remedy):
    return f"""
                try:
                    answer["ok"] = await perform(session, task)
                except client.EIPClientError:
                    {remedy}
"""


AGAIN = "await perform(await connect(first), task)"
CARELESS = [
    ("CLI-1", "uuid.uuid4().hex", '"same"'),
    ("CLI-3", PERFORM, on_error(AGAIN)),
    ("CLI-3", PERFORM, on_error("pass")),
    ("CLI-4", PERFORM, on_error(AGAIN)),
    ("CLI-5", PERFORM, on_error("pass")),
    ("CLI-6", "Task = ", "client.file_transfer.TransferWindow.full = False\nTask = "),
]


def broken_rules(folder, source, *filters):
    (folder / "tasks.py").write_text(source)
    tool = [Path(ENVD).with_name("eip-conformance"), "--json", "--timeout", "60", *filters]
    tool += ["--exchanges", folder, "--client", sys.executable, "--", folder / "tasks.py"]
    done = subprocess.run(tool, capture_output=True, text=True, check=False)
    cases = [json.loads(line) for line in done.stdout.splitlines()]
    assert cases, done.stderr
    return done.returncode, {case["rule"] for case in cases if case["outcome"] != "passed"}


def test_it_keeps_every_must_and_leaves_a_lost_reply_to_its_caller(tmp_path):
    assert broken_rules(tmp_path, SOURCE) == (0, {"CLI-7"})


@pytest.mark.parametrize(("rule", "old", "new"), CARELESS, ids=[row[0] for row in CARELESS])
def test_carelessness_is_caught(tmp_path, rule, old, new):
    assert old in SOURCE
    source = SOURCE.replace(old, new).replace("await connect(task)", "await connect(first := task)")
    assert broken_rules(tmp_path, source, rule) == (1, {rule})
