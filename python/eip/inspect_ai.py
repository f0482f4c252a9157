"""A sandbox for Inspect AI: `Task(..., sandbox=("eip", "docker:IMAGE"))`."""

import errno
import inspect
import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, cast, overload

import anyio
from inspect_ai._util.registry import registry_lookup
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, PrivateAttr
from typing_extensions import Self, Unpack

from . import aio
from ._adapting import (
    Lease,
    Source,
    container,
    makes_a_new_one,
    not_started,
    starting_in,
    text,
    told,
)
from ._blocking import Box
from ._errors import (
    CommandFailed,
    CommandTimeout,
    InvalidInput,
    Unavailable,
    UnknownUser,
    Unsupported,
)
from ._options import Options, to_json

__all__ = ["EipSandbox", "sandbox_for"]

_log = logging.getLogger("eip")

_TASK_FILES = (
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
)
_MAY_BE_SECRET = {"backend", "env", "headers", "token"}


def sandbox_for(target: Source, **options: Unpack[Options]) -> SandboxEnvironmentSpec:
    """What to give as a task's `sandbox`, for a spec, a box, or a target with options."""
    given: dict[str, Any] = {"target": target, **options}
    names = given.keys() & _MAY_BE_SECRET | (
        {"target"} if isinstance(target, Box | aio.Box) else set()
    )
    unlogged = {name: given.pop(name) for name in sorted(names)}
    config = _Config(logged=json.loads(to_json(given)), unlogged=tuple(unlogged))
    config._unlogged.update(unlogged)
    return SandboxEnvironmentSpec("eip", config)


class _Config(BaseModel, frozen=True):
    """Inspect writes this to its logs, so it names a box or a secret without holding it."""

    logged: dict[str, Any]
    unlogged: tuple[str, ...]
    _unlogged: dict[str, Any] = PrivateAttr(default_factory=dict)

    def __hash__(self) -> int:
        return hash(json.dumps(self.logged, sort_keys=True))

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    def arguments(self) -> tuple[Source, Options]:
        if self.unlogged and not self._unlogged:
            lacking = ", ".join(self.unlogged)
            raise InvalidInput(f"a log does not hold the sandbox's {lacking}; run the task itself")
        given = self.logged | self._unlogged
        return given.pop("target"), cast(Options, given)


def _arguments(config: SandboxEnvironmentConfigType | None) -> tuple[Source, Options]:
    if isinstance(config, _Config):
        return config.arguments()
    if config is None:
        raise InvalidInput('name a target, as in sandbox=("eip", "docker:IMAGE")')
    if not isinstance(config, str) or is_compose_yaml(config):
        raise Unsupported(
            "eip cannot start Compose services; use the sandbox `docker` for this task"
        )
    if is_dockerfile(config):
        # Inspect's own sandbox gives a Dockerfile no network either.
        return container(dockerfile=Path(config).absolute(), disable_network=True), {}
    return config, {}


def _folder_of(task_name: str) -> Path:
    """Where Inspect would look for the task's Dockerfile. It does not tell a sandbox."""
    task: Any = registry_lookup("task", task_name)
    return Path(inspect.getfile(inspect.unwrap(task))).parent if task else Path()


@sandboxenv(name="eip")
class EipSandbox(SandboxEnvironment):
    """A sample gets a container of its own, or in a target that all share, a folder of its own."""

    def __init__(self, box: aio.Box) -> None:
        super().__init__()
        self.box = box
        """The environment, for your own calls: `sandbox().as_type(EipSandbox).box`."""
        self._lease: Lease | None = None
        self._has_own_folder = False

    @classmethod
    def config_files(cls) -> list[str]:
        return [*_TASK_FILES]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return _Config(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 16

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _arguments(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        target, options = _arguments(config)
        if not is_dockerfile(config):
            _warn_of_unused_files(task_name)
        lease = Lease(target, options)
        sandbox = cls(await lease.enter())
        sandbox._lease = lease
        if not makes_a_new_one(target, options):
            sandbox.box = starting_in(sandbox.box, f"inspect-{uuid.uuid4().hex[:12]}")
            sandbox._has_own_folder = True
            with anyio.CancelScope(shield=True):
                await sandbox.box.mkdir(".")
        return {"default": sandbox}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(EipSandbox)._end()

    async def _end(self) -> None:
        try:
            if self._has_own_folder:
                await self.box.remove(".", recursive=True)
        except (OSError, Unavailable) as error:
            _log.warning("the sample's folder %s was not removed: %s", self.box.cwd, error)
        finally:
            if self._lease:
                await self._lease.end()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if not cleanup and makes_a_new_one(*_arguments(config)):
            _log.warning("eip keeps no sample's container; to look at one, use a named environment")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with self._as(user) as box:
            try:
                done = await box.run(
                    cmd, input=input, cwd=cwd or None, env=env, timeout=timeout, keep_last=limit
                )
            except CommandTimeout as late:
                printed = text(late.done.stdout + late.done.stderr)
                raise SandboxTimeoutError(str(late), printed, reason="command") from None
            except CommandFailed as failure:
                stderr = f"{text(failure.done.stderr)}\n{failure}"
                return ExecResult(False, failure.done.exit_code, text(failure.done.stdout), stderr)
            except PermissionError:
                raise
            except OSError as fault:
                code, complaint = not_started(fault)
                return ExecResult(False, code, "", complaint)
        stdout, stderr = text(done.stdout), text(done.stderr) + told(done)
        if done.dropped_bytes:
            limit_str = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit_str, stdout + stderr)
        return ExecResult(done.exit_code == 0, done.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with self._as(user) as box:
            await box.write(file, contents, parents=True)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        try:
            with self._as(user) as box:
                content = await box.read(
                    file, max_bytes=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
                )
        except OSError as fault:
            if fault.errno != errno.EFBIG:
                raise
            limit_str = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit_str, None) from None
        return content.decode() if text else content

    @contextmanager
    def _as(self, user: str | None) -> Iterator[aio.Box]:
        """The box for one call, whose errors become Inspect's."""
        try:
            yield self.box if user is None else self.box.as_user(user)
        except (UnknownUser, Unsupported) as error:
            if user is None:
                raise
            raise SandboxUserUnsupportedError(f"{user}: {error}") from error
        except Unavailable as error:
            raise SandboxUnavailableError(str(error)) from error


@cache
def _warn_of_unused_files(task_name: str) -> None:
    for name in _TASK_FILES:
        if (file := _folder_of(task_name) / name).exists():
            _log.warning("%s is not used, since the sandbox names a target", file)
