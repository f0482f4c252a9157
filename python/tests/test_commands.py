import hashlib
import os
import pickle
import socket
import urllib.request

import eip
import pytest


def test_a_command_gives_its_code_and_its_bytes(box):
    done = box.run("printf 'out\\377'; echo err >&2; exit 3")
    assert (done.exit_code, done.stdout, done.stderr) == (3, b"out\xff", b"err\n")
    with pytest.raises(eip.CommandFailed, match="exit code 3: err") as failed:
        done.check()
    assert pickle.loads(pickle.dumps(failed.value)).done == done


def test_a_list_meets_no_shell(box):
    assert box.run(["printf", "%s|", "$HOME", "a b", ""]).stdout == b"$HOME|a b||"


def test_variables_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    (tmp_path / "sub").mkdir()
    with eip.enter("local", cwd=tmp_path, env={"A": "1", "B": "2"}) as box:
        done = box.run(
            "echo $A $B ${INHERITED-no} $PWD", env={"B": "3", "INHERITED": None}, cwd="sub"
        )
    assert done.stdout.decode() == f"1 3 no {tmp_path}/sub\n"


def test_a_signal_has_its_number(box):
    done = box.run("kill -SEGV $$")
    assert (done.exit_code, done.signal) == (139, 11)


def test_a_start_that_fails_says_which_path_is_at_fault(box):
    box.write("plain", "true")
    for command, more, fault, name in [
        (["no-such-program"], {}, FileNotFoundError, "no-such-program"),
        (["absent"], {"keep_descendants": False}, FileNotFoundError, "absent"),
        (["./plain"], {}, PermissionError, "./plain"),
        ("true", {"cwd": "absent"}, FileNotFoundError, box.resolve("absent")),
        ("true", {"cwd": "plain"}, NotADirectoryError, box.resolve("plain")),
    ]:
        with pytest.raises(fault) as raised:
            box.run(command, **more)
        assert raised.value.filename == name


@pytest.mark.parametrize(
    "more", [{"timeout": -1}, {"env": {"A": 1}}, {"cwd": ""}, {"env": {"A": "\0"}}]
)
def test_bad_arguments_are_value_errors(box, more):
    with pytest.raises(ValueError):
        box.run("true", **more)


def test_a_timeout_raises_with_the_output_so_far(box):
    with pytest.raises(TimeoutError) as raised:
        box.run("echo $$; exec sleep 600", timeout=1)
    assert isinstance(raised.value, eip.CommandTimeout)
    assert box.run(f"kill -0 {int(raised.value.done.stdout)}").exit_code != 0


def test_input_of_any_size_arrives_whole_and_need_not_be_read(box):
    data = os.urandom(20 << 20)
    assert box.run("sha256sum", input=data).stdout[:64].decode() == hashlib.sha256(data).hexdigest()
    assert box.run("head -c 3", input=data).stdout == data[:3]
    assert box.run("cat", input="é").stdout == "é".encode()


def test_keep_last_says_how_much_it_dropped(box):
    done = box.run("seq 200000", keep_last=7)
    assert (done.stdout, done.dropped_bytes) == (b"200000\n", 1288895 - 7)


def test_what_a_command_leaves_behind_lasts_until_the_box_closes(tmp_path):
    with eip.enter("local", cwd=tmp_path) as box:
        left = int(box.run("sleep 600 & echo $!").stdout)
        killed = int(box.run("sleep 600 >&- 2>&- & echo $!", keep_descendants=False).stdout)
        assert os.path.exists(f"/proc/{left}") and not os.path.exists(f"/proc/{killed}")
    assert not os.path.exists(f"/proc/{left}")


def test_output_that_passes_through_a_descendant_is_not_lost(box):
    done = box.run("exec > >(tee log); echo result")
    assert done.stdout == b"result\n" or done.is_still_open
    assert any(box.run("exec > >(cat); echo result").stdout for _ in range(5))
    assert box.run("sleep 600 &").is_still_open
    assert not box.run("echo result").is_still_open


def test_a_started_command_spares_what_it_leaves_behind(box):
    process = box.start("sleep 600 & echo $!")
    assert process.wait().exit_code == 0
    assert os.path.exists(f"/proc/{int(process.stdout.readline())}")


def test_a_started_command_streams(box):
    with box.start("cat; printf end; echo oops >&2", stdin=True) as process:
        process.write("one\ntwo\n")
        assert process.stdout.readline() == b"one\n"
        assert process.poll() is None
        with pytest.raises(TimeoutError):
            process.wait(0.01)
        process.close_stdin()
        assert list(process.stdout) == [b"two\n", b"end"]
        assert process.stderr.read() == b"oops\n"
        assert process.wait().exit_code == 0
        with pytest.raises(BrokenPipeError):
            process.write("more")


def test_a_started_command_ends_with_its_block_or_by_a_signal(box):
    with box.start("sleep 600") as process:
        pass
    assert process.wait().exit_code == 137
    process = box.start(["sleep", "600"])
    process.terminate()
    assert process.wait().signal == 15


def test_a_terminal_has_a_size_and_a_screen(box):
    with box.start("read word; stty size; echo got $word; read", terminal=(80, 24)) as process:
        process.resize(50, 10)
        process.write("hello\r")
        assert b"got hello\r\n" in iter(process.stdout)
        assert process.screen().lines[:3] == ["hello", "10 50", "got hello"]


def test_the_lasting_shell_keeps_its_state_through_a_timeout(box):
    shell = box.shell()
    shell.run("mkdir sub; cd sub; COLOUR=teal")
    with pytest.raises(eip.CommandTimeout):
        shell.run("sleep 600", timeout=0.5)
    done = shell.run("echo $COLOUR")
    assert (done.stdout, done.cwd, done.state_lost) == (b"teal\n", box.resolve("sub"), False)
    shell.close()
    assert shell.run("echo $COLOUR").stdout == b"\n"


def test_a_tunnel_reaches_a_server_that_has_no_network(tmp_path):
    (tmp_path / "page").write_text("served")
    serve = ["/usr/bin/python3", "-um", "http.server", "--bind", "127.0.0.1", "8000"]
    with eip.enter("local", cwd=tmp_path, no_network=True) as box, box.start(serve) as server:
        server.stdout.readline()
        with box.forward(8000) as tunnel:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert direct.open(f"http://127.0.0.1:{tunnel.port}/page").read() == b"served"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", tunnel.port))


def test_the_tools_have_schemas_and_work_in_the_box(box):
    tools = box.tools()
    schemas = {tool["name"]: tool["input_schema"] for tool in tools.schemas}
    assert "command" in schemas["bash"]["properties"] and "job_start" not in schemas
    assert box.cwd in tools.instructions
    tools.call("write", {"path": "a.sh", "content": "echo hello; exit 4"})
    reply = tools.call("bash", {"command": "sh a.sh"})
    assert (reply.is_error, reply.exit_code) == (True, 4) and reply.text.startswith("hello")
    assert tools.call("bash", {"command": "echo \ud83d"}).is_error
    assert [tool["name"] for tool in box.tools(["read"]).schemas] == ["read"]
    with pytest.raises(eip.InvalidInput, match="no such tool"):
        box.tools(["rm"])
