"""The tools that a model calls."""

import json
from collections.abc import Mapping
from typing import Any

from . import _native
from ._options import to_json
from ._results import Picture, Reply
from ._waiting import wait


class Tools:
    """The tools of `eip mcp`, for a host that speaks to its model directly."""

    def __init__(self, tools: _native.Tools) -> None:
        self._tools = tools
        self.schemas: list[dict[str, Any]] = json.loads(tools.schemas())
        """Each tool's `name`, `description` and `input_schema`."""
        self.instructions = tools.instructions()
        """Markdown for the system prompt, which tells the model where it is."""

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Reply:
        """Runs a tool. A failure is a reply too, in words that the model can act on."""
        try:
            call = self._tools.call(name, to_json(arguments))
        except ValueError as fault:
            return Reply(f"invalid arguments: {fault}", True, None, None, None)
        text, is_error, exit_code, job, drawn = await wait(call)
        pictures = tuple(Picture(*picture) for picture in drawn)
        return Reply(text, is_error, exit_code, job, next(iter(pictures), None), pictures[1:])
