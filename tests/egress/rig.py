"""Running `eip`."""

import contextlib
import subprocess

CURL = "curl -sS --max-time 30"
BEARER = '-H "Authorization: Bearer $API_KEY"'


def eip(*words, **more):
    return subprocess.run(["eip", *words], capture_output=True, text=True, timeout=120, **more)


def sandboxed(script, *flags):
    return eip("--sandbox", *flags, "run", "--no-stdin", "--", "sh", "-ec", script)


def must(done):
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    return done.stdout


@contextlib.contextmanager
def started(*words):
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        try:
            yield process
        finally:
            process.terminate()
