"""Checkpoints and sync."""

import eip
import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "work").mkdir()
    with eip.enter("local", cwd=tmp_path / "work") as box:
        box.write("a", "1\n")
        yield box


def test_a_wreck_is_seen_and_undone(project, tmp_path):
    checkpoints = project.checkpoints()
    project.run("mkfifo pipe")
    before = checkpoints.create("before")
    assert (before.id, [*before.left_out]) == (1, ["pipe"])
    project.run("rm a; mkdir d")
    diff = checkpoints.diff(before, patch=True)
    assert diff.changes == [eip.Change("a", "removed", False), eip.Change("d", "created", True)]
    assert diff.patch.endswith(b"-1\n")
    assert checkpoints.restore("before", paths=[]).changes == []
    undo = checkpoints.restore("before").undo
    assert project.read("a") == b"1\n"
    checkpoints.delete(undo)
    assert [it.name for it in checkpoints.list()] == ["before"]
    with pytest.raises(FileExistsError):
        checkpoints.create("before")

    checkpoints.export("before", tmp_path / "saved")
    assert checkpoints.import_(tmp_path / "saved", "again").size == 2
    with eip.enter("local", cwd=tmp_path) as other:
        checkpoints.fork("again", other.checkpoints("fork"))
        assert other.read("fork/a") == b"1\n"


def test_a_conflict_is_raised_and_the_rest_is_synced(project, tmp_path):
    sync, here = project.folder_sync(), tmp_path / "here"
    sync.pull(".", here)
    assert sync.progress.done == sync.progress.total
    project.run("echo there | tee a b")
    (here / "a").write_text("here\n")
    with pytest.raises(eip.Incomplete, match="a is not synced: it has changed on both") as raised:
        sync.pull(".", here)
    assert [change.path for change in raised.value.report.changes] == ["b"]

    watch = iter(project.folder_sync(force=True).keep_pushing(here, "."))
    assert next(watch).undo == 1
    (here / "b").unlink()
    assert [*next(watch).passed_over] == ["b"]


def test_the_tools_can_undo(project):
    tools = project.tools(checkpoints=True)
    assert "removed a" in tools.call("bash", {"command": "rm a"}).text
    assert not tools.call("undo", {}).is_error
    assert project.exists("a")
