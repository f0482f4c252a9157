"""What checkpoints, diffs and syncs give back."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from ._results import moment_of


@dataclass(frozen=True)
class Checkpoint:
    """A folder as it was at one time."""

    id: int
    name: str | None
    note: str | None
    created: datetime
    entries: int
    size: int
    left_out_count: int
    left_out: dict[str, str] = field(default_factory=dict)
    """From `create`: the first hundred paths that it leaves out, each with the reason."""
    running_commands: int = 0
    """From `create`: how many commands were running, and may have been writing."""
    evicted: int = 0
    """From `create`: how many old checkpoints without a name went, to make room."""


@dataclass(frozen=True)
class Change:
    path: str
    """Relative to the folder."""
    kind: Literal["created", "modified", "removed"]
    is_folder: bool


@dataclass(frozen=True)
class Report:
    """What a diff has found, or what a restore or a sync has done."""

    changes: list[Change]
    passed_over: dict[str, str]
    """The paths that were left alone on purpose, each with the reason."""
    failed: dict[str, str]
    """The paths that were asked for and are not done, each with the reason."""
    undo: int | None
    """The id of the checkpoint that has what was replaced or removed."""
    patch: bytes = field(default=b"", repr=False)
    """From `diff(patch=True)`: what `git apply` takes."""


@dataclass(frozen=True)
class Progress:
    """How far long work has got. It counts entries while listing, and else bytes."""

    stage: Literal["listing", "reading", "sending", "writing"]
    done: int
    total: int
    """It is 0 if unknown."""


def checkpoint_of(it: dict[str, Any], **more: Any) -> Checkpoint:
    facts = moment_of(it["created_at"]), it["entries"], it["bytes"], it["left_out"]
    return Checkpoint(it["id"], it["name"], it["note"], *facts, **more)


def saved_of(saved: dict[str, Any]) -> Checkpoint:
    return checkpoint_of(
        saved["checkpoint"],
        left_out=_reasons(saved["left_out"]),
        running_commands=saved["running_commands"],
        evicted=saved["evicted"],
    )


def report_of(report: dict[str, Any], patch: bytes = b"") -> Report:
    changes = [
        Change(
            it["relative_path"], it["kind"], (it["after"] or it["before"])["kind"] == "directory"
        )
        for it in report["changes"]
    ]
    passed_over, failed = _reasons(report["passed_over"]), _reasons(report["failed"])
    return Report(changes, passed_over, failed, report["undo"], patch)


def _reasons(entries: list[dict[str, str]]) -> dict[str, str]:
    return {entry["relative_path"]: entry["reason"] for entry in entries}
