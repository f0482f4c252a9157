import json
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import eip
import pytest
from conftest import docker

PROGRAMS = Path(sysconfig.get_path("scripts"))


def containers(image):
    return docker("ps", "-aq", f"--filter=ancestor={image}").decode().split()


def test_a_throw_away_container_goes_with_its_block(image):
    with eip.enter(f"docker:{image}") as box:
        box.write("a.sh", "echo hello")
        assert box.run("sh a.sh", timeout=20).stdout == b"hello\n"
        with pytest.raises(FileNotFoundError):
            box.read("absent")
        with pytest.raises(eip.Unsupported):
            box.stop()
        assert box.exists("a.sh")
    assert containers(image) == []
    with pytest.raises(eip.Unavailable, match="closed"):
        box.run("true")


def test_an_id_lasts_through_stop_until_destroy(image, environment_id):
    target = f"docker:{image}"
    with pytest.raises(eip.Unavailable, match="does not exist"):
        eip.enter(target, id=environment_id, create=False)
    box = eip.enter(target, id=environment_id)
    box.write("note", "kept")
    state = json.loads(json.dumps(box.state))
    box.stop()
    assert docker("ps", "-q", f"--filter=ancestor={image}") == b""
    with eip.enter(target, id=environment_id, state=state) as box:
        assert box.read("note") == b"kept"
        eip.destroy(target, id=environment_id)
        with pytest.raises(eip.Unavailable):
            box.read("note")
    assert containers(image) == []


def test_commands_can_outlive_the_box(image, environment_id):
    spec = {"provider_key": "docker", "configuration": {"image": image}}
    for keeps in (False, True):
        box = eip.enter(spec, id=environment_id)
        pid = int(box.run("sleep 600 & echo $!").stdout)
        box.close(keep_commands=keeps)
        with eip.enter(spec, id=environment_id) as box:
            assert box.exists(f"/proc/{pid}") == keeps
    box.destroy()
    assert containers(image) == []


def test_a_name_that_the_command_made(image, environment_id):
    subprocess.run(
        [PROGRAMS / "eip", "env", "create", environment_id, "--image", image], check=True
    )
    with eip.enter(environment_id) as box:
        box.write("note", "shared")
    assert (
        subprocess.check_output([PROGRAMS / "eip", "--on", environment_id, "cat", "note"])
        == b"shared"
    )
    eip.destroy(environment_id)
    assert containers(image) == []


def test_a_restart_is_mended_with_a_warning(image, environment_id, caplog):
    with eip.enter(f"docker:{image}", id=environment_id, env={"A": "kept"}) as box:
        shell = box.shell()
        shell.run("cd /etc")
        docker("restart", "-t0", *containers(image))
        with ThreadPoolExecutor(5) as pool:
            assert all(pool.map(box.exists, ["/etc/group"] * 5))
        assert box.run("echo $A").stdout == b"kept\n"
        assert "entered again" in caplog.text and shell.run("true").state_lost
        box.destroy()


def test_a_container_that_was_removed_is_said_to_have_lost_its_files(image):
    with eip.enter(f"docker:{image}") as box:
        box.write("note", "lost")
        docker("rm", "-f", *containers(image))
        with pytest.raises(eip.FilesLost):
            box.exists("note")
        assert not box.exists("note")


def test_each_command_runs_once_though_the_stream_is_cut(image):
    cut = "kill -9 $(ps | awk '/[a]ttach --dir/ {print $1}')"
    with eip.enter(f"docker:{image}") as box:
        for n in range(100):
            done = box.run(f"echo {n} | tee -a ran; {cut if n % 20 == 0 else ''}").check()
            assert done.stdout == b"%d\n" % n
        assert box.read("ran").split() == [b"%d" % n for n in range(100)]


def test_a_daemon_that_dies_under_a_command_leaves_its_outcome_unknown(tmp_path):
    with eip.enter(f"stdio:sh -c 'echo $$ > {tmp_path}/pid; exec {PROGRAMS}/envd stdio'") as box:
        with pytest.raises(eip.UnknownOutcome):
            box.run(f"kill -9 $(cat {tmp_path}/pid); sleep 600")


@pytest.mark.parametrize("which", ["image", "worker_image"])
@pytest.mark.parametrize("is_borrowed", [False, True])
def test_any_user_for_one_call(request, which, is_borrowed):
    target = f"docker:{request.getfixturevalue(which)}"
    if is_borrowed:
        started = docker("run", "-d", "--rm", "--pids-limit=256", target[7:], "sleep", "600")
        target = f"container:{started.decode().strip()}"
        request.addfinalizer(lambda: docker("kill", target[10:]))
    with eip.enter(target, cwd="/tmp", env={"A": "set"}) as box:
        box.run("echo guest:x:77:77::/home/guest:/bin/sh >> /etc/passwd", user="root").check()
        assert box.run("echo $(id -un) $HOME $A", user="guest").stdout == b"guest /home/guest set\n"
        assert box.run("id -u; id -g", user="123:456").stdout == b"123\n456\n"
        box.as_user("root").write("roots", "")
        with pytest.raises(PermissionError):
            box.as_user("guest").write("roots", "changed")
        with pytest.raises(eip.UnknownUser, match="nobody-here"):
            box.run("true", user="nobody-here")
        left = int(box.run("sleep 600 & echo $!", user="guest").stdout)
        assert box.start("id -un", user="guest").stdout.read() == b"guest\n"
        assert box.exists(f"/proc/{left}")


def test_a_sandbox_sees_its_folder_and_not_the_programs(tmp_path, tmp_path_factory, monkeypatch):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "secret").touch()
    (tmp_path / ".env").write_text("KEY=1")
    monkeypatch.chdir(elsewhere)
    with eip.enter("local", sandbox=True, cwd=tmp_path, hide=".env") as box:
        box.run("touch made").check()
        assert not box.exists(elsewhere / "secret")
        assert b"KEY" not in box.run("cat .env").stdout
    assert (tmp_path / "made").exists()


def test_a_sandbox_has_a_stand_in_for_a_secret_and_is_told_of_a_block(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "not-for-commands")
    rules = {"allow_host": "api.test", "secret": "API_KEY@api.test"}
    with eip.enter("local", sandbox=True, cwd=tmp_path, **rules) as box:
        variables = box.run("env").stdout
        assert b"API_KEY=a13n_" in variables and b"not-for-commands" not in variables
        reply = box.tools().call("bash", {"command": "getent hosts other.test"})
        assert "--allow-host other.test would allow it" in reply.text


def test_a_command_is_told_of_a_block_once(tmp_path, caplog):
    told = "blocked other.test: it is not an allowed host; allow_host other.test would allow it"
    with eip.enter("local", sandbox=True, cwd=tmp_path, allow_host="api.test") as box:
        done = box.run("getent hosts other.test")
        assert done.notices == (told,) and "blocked other.test" in caplog.text
        with pytest.raises(eip.CommandFailed, match=told):
            done.check()
        assert box.run("true").notices == ()
        assert box.shell().run("getent hosts other.test").notices == (told,)
        box.start("getent hosts other.test").wait()
        assert [box.notices(), box.notices()] == [(told,), ()]


def test_direct_local_offers_only_what_its_spec_does(tmp_path):
    spec = {"provider_key": "direct-local", "configuration": {"root": {"path": tmp_path}}}
    with eip.enter(spec, id="notes") as box:
        box.write("note", "text")
        with pytest.raises(OSError, match="outside the allowed"):
            box.read("/etc/passwd")
        with pytest.raises(eip.Error):
            box.run(["touch", "made"])
    assert os.listdir(tmp_path) == ["note"]


def test_a_sandbox_may_not_have_the_store(tmp_path):
    with pytest.raises(eip.InvalidInput, match="private"):
        eip.enter("local", sandbox=True, cwd=tmp_path, allow_write=os.environ["XDG_STATE_HOME"])


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("local", {"mount": "."}, "mount and entrypoint are for `docker:IMAGE`"),
        ("docker:any", {"sandbox": True}, "sandbox and no_network are for `local`"),
        ("local", {"id": "one"}, "for a spec"),
        ({"provider_key": "docker", "configuration": {"image": "any"}}, {}, "needs an id"),
        ("http://127.0.0.1:1", {"token": "has space"}, "token"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(target, options, words):
    with pytest.raises(eip.InvalidInput, match=words):
        eip.enter(target, **options)


def test_a_misspelt_option_is_a_type_error():
    with pytest.raises(TypeError, match="sandboxed"):
        eip.enter("local", sandboxed=True)


def test_the_wheel_installs_the_programs():
    for name in ("eip", "envd", "a13n-envd"):
        assert subprocess.check_output([PROGRAMS / name, "--version"], text=True).startswith(name)
