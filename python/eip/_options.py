"""The arguments of `enter`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

StrPath = str | os.PathLike[str]

Target = str | Mapping[str, Any]
"""What `eip --on` takes, or a spec."""


class Options(TypedDict, total=False):
    """Most are flags of the `eip` command, and mean the same."""

    cwd: StrPath
    """Where commands and relative paths start. For `local`, it is the folder of the sandbox."""
    env: Mapping[str, str]
    """Variables for every command."""
    start_timeout: float

    mount: StrPath | Sequence[StrPath]
    entrypoint: bool
    sandbox: bool
    allow_read: StrPath | Sequence[StrPath]
    allow_write: StrPath | Sequence[StrPath]
    hide: str | Sequence[str]
    no_network: bool
    allow_host: str | Sequence[str]
    secret: str | Sequence[str]
    """Each is `NAME@HOST`. The value is that of `os.environ[NAME]`."""
    resolve: str | Sequence[str]
    egress_log: StrPath
    egress_record_only: bool
    desktop: bool

    image: str
    trust: bool
    token: str
    ca_file: StrPath
    client_cert: tuple[StrPath, StrPath]
    """The files of a certificate chain and of its key."""
    headers: Mapping[str, str]
    allow_plaintext: bool

    id: str
    """Makes a spec or a `docker:IMAGE` last: the same id finds the same environment again."""
    state: Mapping[str, Any] | None
    """What `Box.state` gave."""
    create: bool
    """With False, an environment that does not exist is `Unavailable`."""
    backend: Mapping[str, Any]
    labels: Mapping[str, str]
    ttl: float


_LISTS = ("mount", "allow_read", "allow_write", "hide", "allow_host", "secret", "resolve")


def request(target: Target, options: Options) -> str:
    """What the native module takes."""
    fields: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"enter() got an unexpected keyword argument {min(unknown)!r}")
    for key in _LISTS:
        if isinstance(fields.get(key), (str, os.PathLike)):
            fields[key] = [fields[key]]
    if (cwd := fields.pop("cwd", None)) and target == "local":
        fields["folder"] = cwd
    if ca_file := fields.get("ca_file"):
        fields["ca"] = Path(ca_file).read_text(encoding="utf-8-sig")
    return to_json({"target": target, **fields})


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(
        f"expected text, a number, a path, a list or a dict, not {type(value).__name__}"
    )


_ENCODER = json.JSONEncoder(default=_plain, allow_nan=False, ensure_ascii=False)
