"""A sandbox for deepagents: `create_deep_agent(model, backend=EipSandbox("docker:IMAGE"))`."""

import base64
import errno
import posixpath

from deepagents.backends.protocol import (
    DeleteResult,
    EditResult,
    ExecuteResponse,
    FileData,
    FileDownloadResponse,
    FileInfo,
    FileUploadResponse,
    GlobResult,
    GlobTruncationReason,
    GrepMatch,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)
from deepagents.backends.sandbox import (
    MAX_BINARY_BYTES,
    TRUNCATION_MSG,
    BaseSandbox,
)
from deepagents.backends.sandbox import MAX_OUTPUT_BYTES as MAX_PAGE_BYTES
from deepagents.backends.utils import (
    EMPTY_OLD_STRING_ERROR,
    InvalidGlobPatternError,
    _get_backend_read_file_type,
    compile_grep_include_glob,
    normalize_read_bounds,
)
from typing_extensions import Self, Unpack

from ._adapting import MAX_OUTPUT_BYTES, Lease, Source, followed, not_started, text, told
from ._blocking import Box
from ._errors import CommandFailed, InvalidInput
from ._options import Options
from ._waiting import block_on

__all__ = ["EipSandbox"]

_MAX_TEXT_BYTES = 64 << 20
_MAX_MATCHES = 10_000

# What a model can cause, and so is told of.
_FAULTS = (OSError, InvalidInput)
# deepagents looks for these words in an error.
_CAUSES: dict[int | None, str] = {
    errno.EACCES: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOENT: "file_not_found",
    errno.ENOTDIR: "not_a_directory",
}


class EipSandbox(BaseSandbox):
    """Enters its target at once. Its file methods need no program in the environment.

    `timeout` is for a command that is given none, in seconds. With 0 there is no limit.
    """

    def __init__(self, target: Source, *, timeout: int = 1800, **options: Unpack[Options]) -> None:
        self._lease, self._timeout = Lease(target, options), timeout
        self._box = block_on(self._lease.enter())
        self.box = Box(self._box)
        """The environment, for your own calls."""

    def close(self) -> None:
        """Closes what it has entered. A `docker:IMAGE` or a spec with no id is removed."""
        block_on(self._lease.end())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def id(self) -> str:
        return self._box.device_id

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        limit = (self._timeout if timeout is None else timeout) or None
        try:
            done = await self._box.run(
                command, timeout=limit, merge_stderr=True, keep_last=MAX_OUTPUT_BYTES
            )
            note = ""
        except CommandFailed as failure:
            done, note = failure.done, f"\nError: {failure}"
        except OSError as fault:
            code, complaint = not_started(fault)
            return ExecuteResponse(complaint, code)
        code = 124 if done.timed_out else done.exit_code
        printed = text(done.stdout) + note + told(done)
        return ExecuteResponse(printed, code, truncated=done.dropped_bytes > 0)

    async def als(self, path: str) -> LsResult:
        try:
            entries = await self._box.list(path)
        except FileNotFoundError:
            return LsResult(error=f"Path '{path}': path_not_found")
        except _FAULTS as fault:
            return LsResult(error=f"Path '{path}': {_cause(fault)}")
        return LsResult(
            entries=[FileInfo(path=it.path, is_dir=it.kind == "directory") for it in entries]
        )

    async def aread(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        try:
            content = await self._box.read(file_path, max_bytes=_MAX_TEXT_BYTES)
        except _FAULTS as fault:
            return ReadResult(error=f"File '{file_path}': {_cause(fault)}")
        is_text = _get_backend_read_file_type(file_path) == "text" and _is_utf8(content)
        result = _page(content, offset, limit) if is_text else _preview(content)
        result.error = result.error and f"File '{file_path}': {result.error}"
        return result

    async def awrite(self, file_path: str, content: str) -> WriteResult:
        try:
            await self._box.write(file_path, content, parents=True)
        except _FAULTS as fault:
            return WriteResult(error=f"Failed to write file '{file_path}': {_cause(fault)}")
        return WriteResult(path=file_path)

    async def aedit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        if not old_string:
            return EditResult(error=EMPTY_OLD_STRING_ERROR)
        try:
            content = await self._box.read(file_path, max_bytes=_MAX_TEXT_BYTES)
            old, new = _with_endings_of(content, old_string.encode(), new_string.encode())
            if not (count := content.count(old)):
                return EditResult(error=f"Error: String not found in file: '{old_string}'")
            if count > 1 and not replace_all:
                return EditResult(
                    error=f"Error: String '{old_string}' appears multiple times. "
                    "Use replace_all=True to replace all occurrences."
                )
            await self._box.write(file_path, content.replace(old, new))
        except _FAULTS as fault:
            return EditResult(error=f"Error editing file '{file_path}': {_cause(fault)}")
        return EditResult(path=file_path, occurrences=count)

    async def adelete(self, file_path: str) -> DeleteResult:
        try:
            await self._box.remove(file_path, recursive=True)
        except _FAULTS as fault:
            return DeleteResult(error=f"Error deleting file '{file_path}': {_cause(fault)}")
        return DeleteResult(path=file_path)

    async def agrep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
    ) -> GrepResult:
        try:
            found = await self._box.grep(
                pattern,
                path or ".",
                glob=glob or "**/*",
                exclude=self.grep_exclude_dirs,
                literal=True,
                limit=_MAX_MATCHES if max_count is None else max_count,
            )
        except _FAULTS as fault:
            return GrepResult(error=f"Path '{path or '.'}': {_cause(fault)}")
        matches = [GrepMatch(path=it.path, line=it.line_number, text=it.text) for it in found]
        return GrepResult(matches=matches, truncated=found.has_more)

    async def aglob(self, pattern: str, path: str | None = None) -> GlobResult:
        root = self._box.resolve(path or ".")
        try:
            # The daemon's globs differ only in that they match hidden names too.
            is_wanted = compile_grep_include_glob(pattern)
            found = await self._box.find(pattern, root, limit=_MAX_MATCHES)
        except (*_FAULTS, InvalidGlobPatternError) as fault:
            return GlobResult(error=f"Path '{root}': {_cause(fault)}")
        matches = [
            FileInfo(path=it.path, is_dir=False)
            for it in found
            if is_wanted(posixpath.relpath(it.path, root))
            and (await followed(self._box, it)).kind == "file"
        ]
        reason: GlobTruncationReason | None = (
            "budget" if found.has_more else "unreadable" if found.skipped else None
        )
        return GlobResult(matches=matches, truncated=bool(reason), truncation_reason=reason)

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                await self._box.write(_absolute(path), content, parents=True)
            except _FAULTS as fault:
                response.error = _cause(fault)
        return responses

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = await self._box.read(_absolute(response.path))
            except _FAULTS as fault:
                response.error = _cause(fault)
        return responses

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return block_on(self.aexecute(command, timeout=timeout))

    def ls(self, path: str) -> LsResult:
        return block_on(self.als(path))

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return block_on(self.aread(file_path, offset, limit))

    def write(self, file_path: str, content: str) -> WriteResult:
        return block_on(self.awrite(file_path, content))

    def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return block_on(self.aedit(file_path, old_string, new_string, replace_all))

    def delete(self, file_path: str) -> DeleteResult:
        return block_on(self.adelete(file_path))

    def grep(
        self,
        pattern: str,
        path: str | None = None,
        glob: str | None = None,
        *,
        max_count: int | None = None,
    ) -> GrepResult:
        return block_on(self.agrep(pattern, path, glob, max_count=max_count))

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        return block_on(self.aglob(pattern, path))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return block_on(self.aupload_files(files))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return block_on(self.adownload_files(paths))


def _cause(fault: Exception) -> str:
    if isinstance(fault, OSError):
        return _CAUSES.get(fault.errno) or fault.strerror or str(fault)
    return str(fault)


def _absolute(path: str) -> str:
    if not posixpath.isabs(path):
        raise InvalidInput("invalid_path")
    return path


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True


def _preview(content: bytes) -> ReadResult:
    if len(content) > MAX_BINARY_BYTES:
        return ReadResult(
            error=f"Binary file exceeds maximum preview size of {MAX_BINARY_BYTES} bytes"
        )
    encoded = base64.b64encode(content).decode()
    return ReadResult(file_data=FileData(content=encoded, encoding="base64"))


def _page(content: bytes, offset: int, limit: int) -> ReadResult:
    offset, limit = normalize_read_bounds(offset, limit)
    if not content or not limit:
        nothing = FileData(content="", encoding="utf-8")
        return ReadResult(file_data=nothing, no_lines_requested=bool(content))
    lines = content.splitlines()
    if offset >= len(lines):
        return ReadResult(error=f"Line offset {offset} exceeds file length ({len(lines)} lines)")
    page, note = b"\n".join(lines[offset : offset + limit]), ""
    if len(page) > MAX_PAGE_BYTES:
        # It ends with a whole line, unless the first alone is too long.
        cut = page[:MAX_PAGE_BYTES]
        page, note = cut.rsplit(b"\n", 1)[0], TRUNCATION_MSG
    end = offset + page.count(b"\n") + 1
    return ReadResult(
        file_data=FileData(content=text(page) + note, encoding="utf-8"),
        total_lines=len(lines),
        start_line=offset + 1,
        end_line=end,
        next_offset=end if end < len(lines) else None,
    )


def _with_endings_of(content: bytes, old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """A model is shown LF where the file has CRLF, and so that is what it quotes."""
    if old in content or b"\r\n" not in content:
        return old, new
    old, new = (it.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for it in (old, new))
    return old, new
