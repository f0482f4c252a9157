import errno
import os
import socket
from datetime import datetime, timezone

import eip
import pytest


def test_bytes_and_text_come_back_as_written(box, tmp_path):
    data = os.urandom(3 << 20)
    box.write("deep/er/data", data, parents=True)
    box.write(tmp_path / "text", "é\r\n")
    box.write("view", bytearray(b"abc"))
    assert (box.read("deep/../deep/er/data"), box.read("text")) == (data, "é\r\n".encode())
    assert box.read("view", max_bytes=3) == b"abc"
    assert b"MemTotal" in box.read("/proc/meminfo")


@pytest.mark.parametrize(
    ("call", "number"),
    [
        (lambda box: box.read("absent"), errno.ENOENT),
        (lambda box: box.read("folder"), errno.EISDIR),
        (lambda box: box.read("folder/file/below"), errno.ENOTDIR),
        (lambda box: box.read("loop"), errno.ELOOP),
        (lambda box: box.read("folder/file", max_bytes=1), errno.EFBIG),
        (lambda box: box.read("/proc/meminfo", max_bytes=1), errno.EFBIG),
        (lambda box: box.write("folder", ""), errno.EISDIR),
        (lambda box: box.write("absent/file", ""), errno.ENOENT),
        (lambda box: box.write("folder/file/a/b", "", parents=True), errno.ENOTDIR),
        (lambda box: box.mkdir("folder", exist_ok=False), errno.EEXIST),
        (lambda box: box.remove("folder"), errno.ENOTEMPTY),
        (lambda box: box.list("folder/file"), errno.ENOTDIR),
        (lambda box: box.rename("loop", "folder/file"), errno.EEXIST),
        (lambda box: box.grep("a", "absent"), errno.ENOENT),
    ],
)
def test_a_fault_is_the_os_error_of_its_cause(box, call, number):
    box.run("mkdir folder; echo text > folder/file; ln -s loop loop").check()
    with pytest.raises(OSError) as raised:
        call(box)
    assert raised.value.errno == number
    assert raised.value.filename.startswith("/")


def test_a_path_never_means_another_file_than_it_does_to_the_kernel(box):
    box.run("mkdir -p real/sub; ln -s real/sub link; echo kept > x").check()
    with pytest.raises(eip.InvalidInput, match="is a link"):
        box.remove("link/../x")
    with pytest.raises(FileNotFoundError):
        box.remove("real/absent/..", recursive=True)
    with pytest.raises(NotADirectoryError):
        box.write("x/", "changed")
    with pytest.raises(IsADirectoryError):
        box.upload(__file__, "new/")
    assert box.read("real/sub/../../x") == b"kept\n" and len(box.list("./")) == 3
    assert box.exists("/") and box.exists("/usr/..")


def test_entries_are_listed_moved_and_removed(box):
    box.run("mkdir d; echo abc > d/.f; ln -s d link; touch -d @1000000000.5 d/.f").check()
    assert [(it.name, it.kind) for it in box.list()] == [("d", "directory"), ("link", "symlink")]
    found = box.stat("link/.f")
    assert (found.size, found.modified) == (4, datetime.fromtimestamp(1e9 + 0.5, timezone.utc))
    box.copy("d/.f", "copy")
    box.rename("copy", "moved")
    box.remove("link", recursive=True)
    assert box.exists("d/.f")
    box.remove("d", recursive=True)
    assert [it.name for it in box.list()] == ["moved"] and not box.exists("moved/below")


def test_a_search_says_what_it_left_out(box):
    box.write("src/a.py", "one\nneedle 1\nneedle 2\n", parents=True)
    box.write("blob", b"\0needle")
    found = box.grep(r"needle \d")
    path = box.resolve("src/a.py")
    assert [(it.path, it.line_number) for it in found] == [(path, 2), (path, 3)]
    assert "blob" in found.skipped[0] and not found.has_more
    first = box.grep("needle", "src/a.py", limit=1)
    assert ([it.path for it in first], first.has_more) == ([path], True)
    assert [it.path for it in box.find("**/*.py")] == [path]
    assert (box.find("*.py"), box.find("/*.py")) == (box.find("**/*.py"), [])
    assert box.grep("needle", exclude="src") == []


def test_folders_go_both_ways_and_name_what_they_skip(box, tmp_path_factory):
    here, back = tmp_path_factory.mktemp("here"), tmp_path_factory.mktemp("back")
    (here / "run.sh").write_text("echo ran")
    (here / "run.sh").chmod(0o755)
    (here / "a.log").touch()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(here / "socket"))
    [skipped] = box.upload(here, "project", exclude="*.log")
    assert skipped.startswith("socket: ")
    assert box.run("project/run.sh").stdout == b"ran\n"
    assert box.download("project", back) == [] and os.listdir(back) == ["run.sh"]
    box.upload(here / "run.sh", "single")
    box.download("single", back / "single")
    assert os.access(back / "single", os.X_OK)
    with pytest.raises(FileNotFoundError):
        box.upload(here / "absent", "anywhere")


def test_any_method_can_be_called(box):
    assert box.call("environment.readiness")["ready"]
    with pytest.raises(eip.Unsupported):
        box.call("x.no.such")
