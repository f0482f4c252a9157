"""OpenEnv's environments in any place, through a tunnel. It needs the package `openenv`.

with GenericEnvClient(provider=ContainerProvider("parrot", on="ssh://lab")).sync() as env:
    env.reset()
"""

from typing import TYPE_CHECKING, Any

from openenv.core.containers.runtime import providers  # type: ignore

from . import _native
from ._blocking import Box, enter
from ._errors import InvalidInput
from ._options import Options, Target, to_json
from ._waiting import block_on, wait

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ContainerProvider(providers.ContainerProvider):  # type: ignore[misc, unused-ignore]
    """Runs the environment with this `name`, or with none the one that is in the image.

    `on` and the options are those of `eip.enter`. With no `on`, the place is a new container of
    the image, or with no image this machine.
    """

    def __init__(
        self, name: str | None = None, *, on: Target | None = None, **options: "Unpack[Options]"
    ) -> None:
        self._name, self._on, self._options = name, on, options
        self._running: tuple[Box, _native.Served] | None = None

    def start_container(
        self,
        image: str | None = None,
        port: int | None = None,
        env_vars: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> str:
        """Gives the service's URL once it is ready. `port` is the one on this machine.

        An image with no `openenv.yaml` needs `app`, as in `app="server.app:app"`.
        """
        app = kwargs.pop("app", None)
        if kwargs:
            raise TypeError(f"start_container() got an unexpected argument {min(kwargs)!r}")
        if self._running:
            raise InvalidInput("this provider has a service already; stop that, or make another")
        if app and self._name:
            raise InvalidInput("app is for an image's own environment, and a name has its own")
        on, options = self._on, self._options.copy()
        options["env"] = {**options.get("env", {}), **(env_vars or {})}
        if image:
            options["image"] = image
        if on is None:
            on = f"docker:{options.pop('image')}" if "image" in options else "local"
        choice = {
            "name": self._name,
            "app": app,
            "port": port or 0,
            "trust": options.get("trust", False),
            "start_timeout": options.get("start_timeout"),
        }
        box = enter(on, **options)
        try:
            served = block_on(wait(box.aio._place.serve_openenv(to_json(choice))))
        except BaseException:
            box.close()
            raise
        self._running = box, served
        return served.url

    def wait_for_ready(self, base_url: str, timeout_s: float = 30.0) -> None:
        """`start_container` has waited already, for up to `start_timeout`."""
        if not self._running or self._running[1].url != base_url:
            raise InvalidInput(f"this provider has no service at {base_url}")

    def stop_container(self) -> None:
        """Ends the service, and closes the place. Only a new container is removed."""
        if self._running:
            (box, served), self._running = self._running, None
            with box:
                block_on(wait(served.stop()))

    def close(self) -> None:
        self.stop_container()
