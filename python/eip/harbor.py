"""An environment for Harbor: `harbor run --env eip.harbor:EipEnvironment`."""

import posixpath
from pathlib import Path
from typing import Any, cast

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from pydantic import create_model

from . import aio
from ._adapting import (
    MAX_OUTPUT_BYTES,
    Lease,
    Source,
    container,
    makes_a_new_one,
    not_started,
    text,
    told,
)
from ._errors import CommandTimeout, InvalidInput, Unavailable, Unsupported
from ._options import Options, Target

__all__ = ["EipEnvironment"]

_shared_targets_in_use: list[object] = []

# With this, Harbor refuses a misspelt `--ek`. The values are for `eip.enter` to check.
_FIELDS: dict[str, Any] = dict.fromkeys(["target", *Options.__annotations__], (Any, None))
_Options = create_model("EipOptions", __base__=EnvironmentOptions, **_FIELDS)


class EipEnvironment(BaseEnvironment):
    """A container from the task's Dockerfile or image, or else the `target` that you give.

    Harbor's `--ek NAME=VALUE` sets `target`, and any option of `eip.enter`.
    """

    options_model = _Options

    def __init__(self, *args: Any, target: Source | None = None, **kwargs: Any) -> None:
        names = kwargs.keys() & Options.__annotations__.keys()
        self._target = target
        self._options = cast(Options, {name: kwargs.pop(name) for name in names})
        self._lease: Lease | None = None
        self._entered: aio.Box | None = None
        self._claim: object = None
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "eip"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(disable_internet=self._target is None)

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        if (compose := self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise Unsupported(f"eip cannot start the services of {compose}; use --env docker")
        if self._host_mounts:
            raise Unsupported("eip takes none of Harbor's mounts; use --env docker")
        if self._target is None:
            image = self.task_env_config.docker_image
            require_agent_environment_definition(self.environment_dir, docker_image=image)
        elif self._effective_cpus or self._effective_memory_mb:
            raise Unsupported(
                "the task limits its cpus or memory, and your target has its own limits; "
                "leave the target out, or pass --cpus ignore --memory ignore"
            )

    def _container(self, force_build: bool) -> Target:
        image, memory_mb = self.task_env_config.docker_image, self._effective_memory_mb
        is_prebuilt = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        )
        return container(
            image=image if is_prebuilt else None,
            dockerfile=None if is_prebuilt else (self.environment_dir / DOCKERFILE_NAME).absolute(),
            cpus=self._effective_cpus,
            memory_gb=memory_mb and memory_mb * 2**20 / 1e9,
            disable_network=self._network_disabled,
            entrypoint=True,
        )

    def _claim_if_shared(self, target: Source) -> None:
        """Two trials in one place would read each other's rewards."""
        if makes_a_new_one(target, self._options):
            return
        claim = (target, self._options.get("id"))
        if claim in _shared_targets_in_use:
            raise InvalidInput("another trial is using this target; pass --n-concurrent 1")
        _shared_targets_in_use.append(claim)
        self._claim = claim

    async def start(self, force_build: bool) -> None:
        target = self._target
        if target is None:
            target = self._container(force_build)
        else:
            self.logger.warning("The task runs in your target, and not in an image of its own")
        self._claim_if_shared(target)
        self._lease = Lease(target, self._options)
        self._entered = await self._lease.enter()
        if workdir := self.task_env_config.workdir:
            await self._root.mkdir(workdir)
        # In a target that lasts, an earlier trial's reward must not count for this one.
        made = await self.empty_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code:
            raise Unsupported(f"Harbor's folders for logs cannot be made: {made.stderr}")
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """A container goes either way, as in Harbor's own Docker environment. Its image stays."""
        if self._claim:
            _shared_targets_in_use.remove(self._claim)
        self._entered = self._claim = None
        if self._lease:
            await self._lease.end()

    @property
    def _box(self) -> aio.Box:
        if self._entered is None:
            raise Unavailable("the environment has not been started")
        return self._entered

    @property
    def _root(self) -> aio.Box:
        """Files are copied with root's rights, as by `docker cp`."""
        return self._box.as_user("root")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        try:
            done = await self._box.run(
                command,
                cwd=cwd or self.task_env_config.workdir,
                env=self._merge_env(env),
                timeout=timeout_sec or None,
                user=self._resolve_user(user),
                keep_last=MAX_OUTPUT_BYTES,
            )
        except CommandTimeout as late:
            # Harbor would take a `TimeoutError` for the end of the agent's or the verifier's time.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from late
        except OSError as fault:
            code, complaint = not_started(fault)
            return ExecResult(stdout="", stderr=complaint, return_code=code)
        stdout, stderr = text(done.stdout), text(done.stderr) + told(done)
        if done.dropped_bytes:
            stderr += f"\n[The first {done.dropped_bytes} bytes of the output are left out.]\n"
        if on_output := self._output_callback():
            if stdout:
                await on_output(stdout, "stdout")
            if stderr:
                await on_output(stderr, "stderr")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._root.mkdir(posixpath.dirname(self._root.resolve(target_path)))
        await self._root.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._root.mkdir(target_dir)
        self._tell_of(await self._root.upload(source_dir, target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self._root.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        self._tell_of(await self._root.download(source_dir, target_dir))

    def _tell_of(self, left_out: list[str]) -> None:
        for line in left_out:
            self.logger.warning("Not copied: %s", line)
