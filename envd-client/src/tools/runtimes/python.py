"""The runtime `python`. It runs in the guest, and needs no package.

It is two processes. The child runs the code. The parent alone writes to the host: it passes on
the child's messages, and wraps all that the child prints, so that no output can pass for one.
"""

from __future__ import annotations

import ast
import base64
import builtins
import codecs
import contextlib
import io
import json
import linecache
import os
import select
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

FROM_HOST, TO_HOST = 3, 4
PIPE_BYTES = 1 << 20
MAX_TEXT = 1 << 18
MAX_PICTURE_BYTES = 3_750_000
OWN_FILE = sys._getframe().f_code.co_filename


def encoded(kind: str, **fields: object) -> bytes:
    text = json.dumps({"type": kind, **fields}, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="replace") + b"\n"


def shortened(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[: MAX_TEXT // 2]}[{len(text) - MAX_TEXT} characters]{text[-MAX_TEXT // 2 :]}"


def relay(messages: int, streams: dict[int, str]) -> None:
    """Runs until the child has ended. What was printed before a message goes before it."""
    decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in streams}
    unfinished = b""
    with open(TO_HOST, "wb") as host:
        while True:
            ready = select.select([messages, *streams], [], [])[0]
            piece = os.read(messages, PIPE_BYTES) if messages in ready else None
            for pipe in select.select(list(streams), [], [], 0)[0]:
                if printed := os.read(pipe, PIPE_BYTES):
                    host.write(encoded(streams[pipe], text=decoders[pipe].decode(printed)))
                else:
                    del streams[pipe]
            if piece == b"":
                return
            whole, end, unfinished = (unfinished + (piece or b"")).rpartition(b"\n")
            host.write(whole + end)
            host.flush()


class ToolError(Exception):
    """A tool has failed. The text is its reply."""


class Host:
    """The child's end of the channel."""

    def __init__(self, messages: int) -> None:
        self.requests, self.messages = open(FROM_HOST, "rb"), open(messages, "wb")
        self.turn = threading.RLock()
        self.pid = os.getpid()
        self.is_running = self.is_talking = self.is_interrupted = False
        signal.signal(signal.SIGINT, self.interrupt)

    def interrupt(self, *_: object) -> None:
        self.is_interrupted = self.is_running and self.is_talking
        if self.is_running and not self.is_talking:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """Puts an interruption off, since half a message would end the runtime."""
        if os.getpid() != self.pid:
            raise ToolError("only the runtime's own process can reach the host")
        is_main = threading.current_thread() is threading.main_thread()
        with self.turn:
            self.is_talking = is_main
            try:
                yield
            finally:
                self.is_talking = False
        if is_main and self.is_interrupted:
            self.interrupt()

    def write(self, kind: str, **fields: object) -> None:
        self.messages.write(encoded(kind, **fields))
        self.messages.flush()

    def send(self, kind: str, **fields: object) -> None:
        with self.talking():
            self.write(kind, **fields)

    def call(self, tool: str, arguments: dict[str, object]) -> str:
        with self.talking():
            if not self.is_running:
                raise ToolError("a tool can be called only during an execution")
            self.write("call", tool=tool, arguments=arguments)
            reply = json.loads(self.requests.readline())
        if reply["is_error"]:
            raise ToolError(reply["text"])
        return str(reply["text"])

    def send_picture(self, png: bytes) -> None:
        if len(png) > MAX_PICTURE_BYTES:
            print(f"A picture of {len(png)} bytes is too large to show.", file=sys.stderr)
        else:
            self.send("picture", data=base64.b64encode(png).decode())


class Tools:
    """The agent's tools, as in `tools.read(path="a.txt")`."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def __getattr__(self, name: str) -> Callable[..., str]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda given=(), /, **arguments: self._host.call(name, dict(given, **arguments))


class Figures:
    """Sends matplotlib's figures. As a finder of modules, it has `pyplot.show` do so too."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "matplotlib.pyplot" else None
        if spec:
            loader: Any = spec.loader
            load = loader.exec_module

            def load_with_show(module: Any) -> None:
                load(module)
                module.show = lambda *_, **__: self.send_all()

            loader.exec_module = load_with_show
        return spec

    def send(self, figure: Any) -> None:
        png = io.BytesIO()
        try:
            figure.savefig(png, format="png", bbox_inches="tight")
        finally:
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(figure)
        self.host.send_picture(png.getvalue())

    def send_all(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            for number in pyplot.get_fignums():
                self.send(pyplot.figure(number))

    def send_value(self, value: Any) -> None:
        if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            self.send(value)
        elif hasattr(type(value), "_repr_png_") and isinstance(png := value._repr_png_(), bytes):
            self.host.send_picture(png)


def evaluate(code: str, name: str, variables: dict[str, Any]) -> object:
    """Gives the value of a last expression."""
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec", dont_inherit=True), variables)
    if last is None:
        return None
    return eval(compile(ast.Expression(last.value), name, "eval", dont_inherit=True), variables)


def described(error: BaseException) -> str:
    """The traceback, without the frames of this file."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if frame.filename != OWN_FILE]
    return shortened("".join(report.format()).rstrip())


def serve(host: Host) -> None:
    figures = Figures(host)
    sys.meta_path.insert(0, figures)
    sys.path.insert(0, "")
    os.environ.setdefault("MPLBACKEND", "Agg")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(builtins).update(
        tools=Tools(host),
        ToolError=ToolError,
        output=lambda given=(), /, **keys: host.send("output", output=dict(given, **keys)),
    )
    for number, line in enumerate(host.requests, 1):
        request = json.loads(line)
        vars(builtins)["settings"] = request["settings"]
        shown = failure = None
        try:
            try:
                host.is_running = True
                host.send("running")
                value = evaluate(request["code"], f"<execution {number}>", vars(main))
                if value is not None and os.getpid() == host.pid:
                    shown = shortened(repr(value))
                    figures.send_value(value)
            finally:
                if os.getpid() == host.pid:
                    figures.send_all()
                host.is_running = False
        except BaseException as error:
            host.is_running = False
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                failure = described(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() != host.pid:
            os._exit(failure is not None)
        host.send("done", value=shown, error=failure)


def start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    messages, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
    if child := os.fork():
        for pipe in (FROM_HOST, messages[1], stdout[1], stderr[1]):
            os.close(pipe)
        relay(messages[0], {stdout[0]: "stdout", stderr[0]: "stderr"})
        status = os.waitpid(child, 0)[1]
        os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))
    os.dup2(stdout[1], 1)
    os.dup2(stderr[1], 2)
    for pipe in (TO_HOST, messages[0], *stdout, *stderr):
        os.close(pipe)
    os.set_inheritable(FROM_HOST, False)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)
        for number in (1, 2)
    )
    # A fork that kept the channel open would hide the end of this process from its parent.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, messages[1], inheritable=False))
    serve(Host(messages[1]))


if __name__ == "__main__":
    start()
