"""Tasks, threads, signals, forks and the exit."""

import asyncio
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import eip
import pytest
import trio
from conftest import docker

# Holds the FIFO open for as long as it lives.
HOLD = "exec 3> fifo; echo >&3; sleep 600"


@contextmanager
def fifo_in(folder):
    os.mkfifo(folder / "fifo")
    reader = os.open(folder / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    yield reader
    os.close(reader)


def next_byte(reader):
    """A newline when the command has started, and nothing when it has ended."""
    assert select.select([reader], [], [], 60)[0]
    return os.read(reader, 1)


def python(program, *arguments, **more):
    words = [
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        "-c",
        program,
        *map(str, arguments),
    ]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **more)


def test_cancelling_an_asyncio_task_ends_its_command(box, tmp_path):
    async def main(fifo):
        task = asyncio.create_task(box.aio.run(HOLD))
        assert await asyncio.to_thread(next_byte, fifo) == b"\n"
        task.cancel()
        assert await asyncio.to_thread(next_byte, fifo) == b""
        assert (await box.aio.run("echo on")).stdout == b"on\n"

    with fifo_in(tmp_path) as fifo:
        asyncio.run(main(fifo))


def test_cancelling_in_trio_ends_the_command(tmp_path):
    async def main(fifo):
        async with eip.aio.enter("local", cwd=tmp_path) as box:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(box.run, HOLD)
                assert await trio.to_thread.run_sync(next_byte, fifo) == b"\n"
                nursery.cancel_scope.cancel()
            assert await trio.to_thread.run_sync(next_byte, fifo) == b""

    with fifo_in(tmp_path) as fifo:
        trio.run(main, fifo)


def test_closing_under_a_command_never_says_that_it_did_not_run(box, tmp_path):
    with fifo_in(tmp_path) as fifo, ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, HOLD)
        assert next_byte(fifo) == b"\n"
        # Its start has been answered once a later one has.
        box.run("true")
        box.close()
        assert not isinstance(running.exception(), eip.Unavailable)


def test_a_cancelled_read_loses_no_output(box):
    async def main():
        process, read = await box.aio.start("seq 3000 | while read n; do echo $n; done"), b""
        for patience in range(200):
            task = asyncio.ensure_future(process.stdout.read_some())
            for _ in range(patience):
                await asyncio.sleep(0)
            if not task.cancel():
                read += task.result()
            await asyncio.wait([task])
        return read + await process.stdout.read()

    assert asyncio.run(main()).split() == [b"%d" % n for n in range(1, 3001)]


def test_ctrl_c_ends_the_command_and_spares_the_box(tmp_path):
    program = f"""
import eip, sys
with eip.enter("local") as box:
    try:
        box.run({HOLD!r})
    except KeyboardInterrupt:
        sys.stdin.read()
        print(box.run("echo on").stdout.decode(), end="")
"""
    with fifo_in(tmp_path) as fifo:
        host = python(program, cwd=tmp_path, stdin=subprocess.PIPE, start_new_session=True)
        assert next_byte(fifo) == b"\n"
        os.killpg(host.pid, signal.SIGINT)
        assert next_byte(fifo) == b""
        assert host.communicate() == (b"on\n", b"")


def test_many_threads_and_many_tasks_share_a_box(box):
    expected = [b"%d\n" % n for n in range(300)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda n: box.run(f"echo {n}").stdout, range(300))) == expected

    async def main():
        return await asyncio.gather(*(box.aio.run(f"echo {n}") for n in range(300)))

    assert [done.stdout for done in asyncio.run(main())] == expected


def test_a_fork_enters_anew_and_leaves_the_parents_box_alone(image):
    program = """
import eip, os, sys
with eip.enter(sys.argv[1]) as box, eip.enter("local") as here:
    cat = here.start("cat", stdin=True)
    (hold, release), child = os.pipe(), os.fork()
    if child == 0:
        try:
            box.run("true")
        except eip.Error as error:
            print(error)
        with eip.enter(sys.argv[1]) as own:
            print(own.run("echo child").stdout.decode(), end="", flush=True)
        os.read(hold, 1)
        sys.exit()
    cat.close_stdin()
    assert cat.wait().exit_code == 0
    here.close()
    os.write(release, b"x")
    assert os.waitpid(child, 0)[1] == 0
    print(box.run("echo parent").stdout.decode(), end="")
"""
    out, err = python(program, f"docker:{image}").communicate()
    assert err == b"" and out.endswith(b"after a fork, enter again\nchild\nparent\n")


@pytest.mark.parametrize("ending", ["pass", "raise SystemExit(0)", "del box"])
def test_the_exit_closes_what_was_left_open(image, ending):
    program = f"""
import eip, sys, threading
def work(box):
    try:
        box.run("sleep 600")
    except eip.Error:
        pass
box = eip.enter(sys.argv[1])
threading.Thread(target=work, args=[eip.enter(sys.argv[1])], daemon=True).start()
{ending}
"""
    host = python(program, f"docker:{image}")
    assert (host.communicate(), host.returncode) == ((b"", b""), 0)
    assert docker("ps", "-aq", f"--filter=ancestor={image}") == b""


def test_a_host_that_is_killed_takes_its_local_commands_along(tmp_path):
    with fifo_in(tmp_path) as fifo:
        host = python(f"import eip; eip.enter('local').run({HOLD!r})", cwd=tmp_path)
        assert next_byte(fifo) == b"\n"
        host.kill()
        host.communicate()
        assert next_byte(fifo) == b""
