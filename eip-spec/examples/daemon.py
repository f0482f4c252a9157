#!/usr/bin/env python3
"""A small EIP 0.3 daemon for POSIX: the profiles `core` and `files`, over stdio.

It answers each request before it reads the next, so no request ever meets a running operation.
"""

import json
import os
import re
import signal
import stat
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from errno import EDQUOT, EEXIST, ELOOP, ENAMETOOLONG, ENOENT, ENOSPC, ENOTEMPTY, EXDEV
from hashlib import sha256
from itertools import count, islice
from pathlib import Path
from secrets import randbits, token_hex
from types import SimpleNamespace as Record
from typing import Any

Json = dict[str, Any]
SCHEMA = json.loads((Path(__file__).parent / "../spec/schema.json").read_bytes())
DEFS, METHODS = SCHEMA["$defs"], SCHEMA["methods"]
CORE = r"initialize|device\.describe|(session|environment|operation|receipt)\..*"
FILES = r"file\.(stat|read_text|write_text|list|mkdir|copy|move|remove)"
OFFERED = [name for name in METHODS if re.fullmatch(f"{CORE}|{FILES}", name)]
TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
PATH = r"/|(/(?!\.\.?(/|\Z))[^/\0]+)+"  # VAL-2
# The codes are in the order in which the schema lists the error types.
CODES = [32700, *range(32600, 32604), 32001, 32002, 32003, 32010, 32011, 32012, 32020, 32021]
CODES += [32030, 32031, 32032, *range(32040, 32044), *range(32050, 32054), 32060, 32061]
CAUSES: dict[int | None, str] = {ENOENT: "not_found_or_denied", ELOOP: "not_found_or_denied"}
CAUSES |= {EEXIST: "conflict", ENOTEMPTY: "conflict", ENAMETOOLONG: "invalid_params"}
CAUSES |= {ENOSPC: "quota_exceeded", EDQUOT: "quota_exceeded", EXDEV: "unsupported"}
MEDIA = r"application/(json(; *charset=utf-8)?|vnd\.a13n\.eip-data)"
LIMITS = dict.fromkeys(DEFS["Limits"]["required"], 2**20) | {"max_file_bytes": 2**26}
COUNTS = {"max_sessions": 64, "max_operation_records": 1024}
LIFECYCLE = {"idle_timeout_ms": 300_000, "disconnect_grace_ms": 1}
DEVICE: Json = {"limits": LIMITS, "lifecycle": LIFECYCLE, "available_methods": OFFERED}
DEVICE.update(path_style="posix", default_working_directory=os.getcwd(), directory_discovery=False)
SESSIONS: dict[str, Record] = {}


class EipError(Exception):
    """A refusal or a failure. Its arguments are an error type, a message and any evidence."""


def need(condition: object, error_type: str, message: str, **evidence: object) -> None:
    if not condition:
        raise EipError(error_type, message, evidence)


def failure(cause: Exception, **evidence: object) -> Json:
    kind = CAUSES.get(cause.errno, "denied") if isinstance(cause, OSError) else "internal_error"
    kind, message, more = cause.args if isinstance(cause, EipError) else (kind, str(cause), {})
    hints = {"busy": "after_capacity", "conflict": "reconcile_first" if evidence else "never"}
    data = dict(error_type=kind, retry_hint=hints.get(kind, "never"), dispatch_stage="pre_dispatch")
    code = -CODES[DEFS["ErrorType"]["enum"].index(kind)]
    return {"error": {"code": code, "message": message, "data": data | evidence | more}}


def canonical(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode()


def moment(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def conform(value: Any, schema: Json, name: str = "params") -> Any:
    """Checks a value against its schema (MSG-6), and returns it without defaults (MSG-8)."""
    schema = schema.get("anyOf", [schema])[0]
    schema = DEFS[schema["$ref"].split("/")[-1]] if "$ref" in schema else schema
    for choice in schema.get("oneOf", []):
        with suppress(EipError):
            return conform(value, choice, name)
    fits = TYPES.get(type(value), "other") in schema.get("type", "")
    fits &= value in schema.get("enum", [schema.get("const", value)])
    if fits and isinstance(value, int):
        fits = schema.get("minimum", 0) <= value < 2 ** (32 if "uint32" in schema.values() else 64)
    elif fits and isinstance(value, str):
        fits = schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
        fits &= schema.get("format") != "eip-absolute-path" or bool(re.fullmatch(PATH, value))
    elif fits and isinstance(value, list):
        fits = schema.get("minItems", 0) <= len(value) <= schema.get("maxItems", len(value))
        value = [conform(item, schema["items"], name) for item in value]
    elif fits and isinstance(value, dict):
        fields, given = schema["properties"], {k: v for k, v in value.items() if v is not None}
        fits = value.keys() <= fields.keys() and given.keys() >= set(schema["required"])
        value = {k: conform(v, fields[k], k) for k, v in given.items() if k in fields}
        value = {k: v for k, v in value.items() if v != fields[k].get("default")}
    need(fits, "invalid_params", "A value does not fit the schema.", field=name)
    return value


def info(path: Path, follow: bool = False) -> Json:
    found = path.stat(follow_symlinks=follow)
    kind = KINDS.get(stat.S_IFMT(found.st_mode), "other")
    common = {"path": {"path": str(path)}, "kind": kind, "modified_at": moment(found.st_mtime)}
    extra = {"size_bytes": found.st_size, "executable": bool(found.st_mode & 0o111)}
    return common | extra if kind == "file" else common


def regular(path: Path, follow: bool = True) -> Path:
    need(info(path, follow)["kind"] == "file", "denied", "This is not a regular file.")
    return path


def is_text(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def page(items: Iterable[Any], limit: int, path: Path) -> tuple[list[Any], bool]:
    """Takes as many items as fit in a reply, and tells whether one was left (FILE-5)."""
    room = LIMITS["max_response_bytes"] - 1024 - len(canonical(str(path)))
    taken: list[Any] = []
    for item in items:
        if len(taken) == limit or (room := room - len(canonical(item)) - 1) < 0:
            need(taken, "output_limit_exceeded", "The first item does not fit in a reply.")
            return taken, True
        taken.append(item)
    return taken, False


def read_text(path: Path, offset: int, limit: int, width: int) -> Json:
    def cut(number: int, raw: bytes) -> tuple[str, int]:
        need(number > offset + limit or is_text(raw), "unsupported", "This is not text.")  # READ-3
        line, end, _ = raw.decode(errors="replace").partition("\n")
        return line[:width] + end, number if len(line) > width else 0

    with regular(path).open("rb") as file:
        rows = islice(map(cut, count(1), file), min(offset, sys.maxsize), None)
        lines, more = page(rows, limit, path)
    body = {"text": "".join(t for t, _ in lines), "truncated_lines": [n for _, n in lines if n]}
    return dict(body, line_offset=offset, lines_read=len(lines), has_more=more)


def publish(path: Path, mode: str, data: bytes, bits: int | None, x_bit: bool | None) -> None:
    """Writes a file beside the destination, and then renames it into place (WRT-1 to WRT-3)."""
    if mode in ("replace", "append") or os.path.lexists(path):
        old = regular(path, follow=False).stat()
        need(mode != "create", "conflict", "The file exists.")
        bits = old.st_mode if bits is None else bits
    if mode == "append":
        need(is_text(data := path.read_bytes() + data), "unsupported", "This is not text.")
    need(len(data) <= LIMITS["max_file_bytes"], "quota_exceeded", "The file is too large.")
    with ExitStack() as cleanup, (staged := path.with_name(f".{token_hex()}")).open("xb") as file:
        cleanup.callback(staged.unlink, missing_ok=True)
        bits = (staged.stat().st_mode if bits is None else bits) & 0o777
        staged.chmod({None: bits, True: bits | (bits & 0o444) >> 2, False: bits & 0o666}[x_bit])
        file.write(data)
        file.flush()
        os.fsync(file)
        staged.replace(path)
        cleanup.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        os.fsync(folder)


def remove(path: Path, recursive: bool, limit: int) -> int:
    """Counts a tree, and only then removes it, from the leaves up (TREE-3)."""
    for entry in (tree := [path]):
        tree += entry.iterdir() if recursive and info(entry)["kind"] == "directory" else []
        need(len(tree) <= limit, "quota_exceeded", "The tree has too many entries.")
    for gone, entry in enumerate(reversed(tree)):
        try:
            (os.rmdir if info(entry)["kind"] == "directory" else os.unlink)(entry)
        except OSError as error:
            need(False, CAUSES.get(error.errno, "denied"), str(error), emitted_items=gone)
    return len(tree)


def run_file(method: str, p: Record) -> Json:
    match method:
        case "file.stat":
            return {"info": info(p.path, p.follow_symlinks)}
        case "file.read_text":
            lines = read_text(p.path, p.line_offset, p.line_limit, p.max_line_length)
            return {"info": info(p.path, follow=True), **lines}
        case "file.list":
            found = [n for n in os.listdir(bytes(p.path)) if p.include_hidden or n[:1] != b"."]
            names = sorted(n.decode() for n in found if is_text(n))
            rows = ({"relative_path": n, "info": info(p.path / n)} for n in names[p.offset :])
            entries, more = page(rows, p.max_results, p.path)
            omitted = {"omitted_unrepresentable_entries": len(found) - len(names)}
            return {"entries": entries, "offset": p.offset, "has_more": more, **omitted}
        case "file.write_text":
            need(is_text(data := p.text.encode()), "unsupported", "This is not text.")
            publish(p.path, p.mode, data, None, p.executable)
            return {"info": info(p.path), "bytes_written": len(data)}
        case "file.copy":
            with regular(p.source).open("rb") as file:
                data, bits = file.read(LIMITS["max_file_bytes"] + 1), p.source.stat().st_mode
            publish(p.destination, "upsert" if p.replace else "create", data, bits, None)
            return {"destination": info(p.destination), "bytes_copied": len(data)}
        case "file.mkdir":
            missing = sum(not folder.exists() for folder in (p.path, *p.path.parents))
            p.path.mkdir(parents=p.parents, exist_ok=p.exist_ok)
            return {"info": info(p.path, follow=True), "created_directories": missing}
        case "file.move":
            need(p.replace or not os.path.lexists(p.destination), "conflict", "The name is taken.")
            try:
                p.source.rename(p.destination)
            except OSError as error:  # A folder that has content must first step aside (TREE-2).
                source, target = (Path(os.path.realpath(end)) for end in (p.source, p.destination))
                if error.errno != ENOTEMPTY or target in source.parents:
                    raise
                aside = target.rename(target.with_name(f".{token_hex()}"))
                source.rename(target)
                remove(aside, True, sys.maxsize)
            return {"destination": info(p.destination)}
    need(p.path.name and p.max_entries, "denied", "This may not be removed.")
    need(info(p.path)["kind"] == p.expected_kind, "conflict", "The entry is of another kind.")
    return {"removed_entries": remove(p.path, p.recursive, p.max_entries)}


def run_device(method: str, p: Record) -> Json:
    if method == "device.describe":
        return {"descriptor": DEVICE}
    ids = {"device_id": DEVICE["device_id"], "generation": DEVICE["generation"]}
    fits = p.expected_device_id in (None, ids["device_id"])
    if method == "initialize":
        need(fits and "0.3" in p.supported_protocol_versions, "protocol_incompatible", "No match.")
        server = {"name": "a13n-envd", "version": "example"}
        return {"protocol_version": "0.3", "server": server, "descriptor": DEVICE}
    fits &= p.expected_generation == ids["generation"] and p.protocol_version == "0.3"
    need(fits, "protocol_incompatible", "This is another Device, generation or version.")
    need(set(p.required_methods) <= set(OFFERED), "unsupported", "A required method is missing.")
    need(p.egress is None, "invalid_params", "This Device does not control egress.")
    folder = p.working_directory or os.getcwd()
    need(os.path.isdir(folder), "not_found_or_denied", "There is no such folder.")
    need(len(SESSIONS) < COUNTS["max_sessions"], "busy", "Too many Sessions are open.")
    ids["session_id"] = key = token_hex(16)
    about = dict(ids, working_directory=folder, limits=LIMITS, lifecycle=LIFECYCLE)
    about["boundary"] = DEVICE["boundary"]
    about["available_methods"] = [m for m in OFFERED if METHODS[m]["scope"] == "session"]
    about["execution_features"] = dict.fromkeys(DEFS["ExecutionFeatures"]["required"], False)
    SESSIONS[key] = Record(ids=ids, descriptor=about, ledger={}, ready=False, used=time.monotonic())
    return {"descriptor": about}


def run_session(method: str, p: Record, session: Record) -> Json:
    match method:
        case "session.attach" | "environment.describe":
            return {"descriptor": session.descriptor}
        case "session.keepalive":
            return {"alive": True}
        case "session.close":
            del SESSIONS[session.ids["session_id"]]
            return {"closed": True}
        case "environment.readiness":
            session.ready = True
            return {"ready": True, **session.ids}
        case "operation.cancel":
            known = p.target_operation_id in session.ledger
            return {"status": "already_terminal" if known else "not_found"}
        case "receipt.get":
            need(p.operation_id in session.ledger, "not_found_or_denied", "There is no record.")
            return {"receipt": session.ledger[p.operation_id].receipt}
    return run_file(method, p)


def dispatch(method: str, given: Json, session: Record | None) -> Json:
    """Checks the params, and runs the method unless the ledger has its reply."""
    spec = METHODS[method]
    params = conform(given, spec["params"])
    full = {k: params.get(k, v.get("default")) for k, v in spec["params"]["properties"].items()}
    paths = {k: Path(params[k]["path"]) for k in params.keys() & {"path", "source", "destination"}}
    p = Record(**full | paths)
    if spec["scope"] == "device":
        return {"result": run_device(method, p)}
    if session is None:
        raise EipError("not_initialized", "There is no such Session.", {})
    early = spec["class"] == "exempt" or method == "environment.readiness"
    need(session.ready or early, "not_initialized", "The Session is not ready.")  # SES-3
    key = params.get("context", {}).get("operation_id")
    digest = sha256(f"0.3\0{method}\0".encode() + canonical(params | {"context": {}})).hexdigest()
    if record := session.ledger.get(key):  # LED-2
        need(record.receipt["request_digest"] == digest, "conflict", "The id has been used.")
        session.ledger[key] = session.ledger.pop(key)  # The most recently used is last (LED-9).
        return dict(record.reply)
    if spec["class"] != "replayed":
        return {"result": conform(run_session(method, p, session), spec["result"])}
    ids = dict(session.ids, operation_id=key)
    receipt = dict(ids, method=method, request_digest=digest, stage="completed")
    try:
        reply: Json = {"result": run_file(method, p) | {"receipt": receipt}}
    except Exception as cause:  # ERR-3
        reply = failure(cause, dispatch_stage="completed", receipt=receipt, **ids)
    receipt.update(outcome="succeeded" if "result" in reply else "failed", observed_at=moment())
    session.ledger[key] = Record(receipt=receipt, reply=reply)
    if len(session.ledger) > COUNTS["max_operation_records"]:  # LED-8
        del session.ledger[next(iter(session.ledger))]
    return reply


def depth(value: object) -> int:
    inner = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(inner, list) else 0


def answer(body: str, first: bool) -> Json:
    """Checks the envelope (MSG-2 to MSG-5), and returns the reply, whatever happens."""
    reply: Json = {"jsonrpc": "2.0", "id": None}
    objects: list[list[tuple[str, Any]]] = []
    try:
        canonical(request := json.loads(body, parse_constant=int))  # NaN and lone surrogates fail.
        json.loads(body, object_pairs_hook=objects.append)  # This pass keeps repeated keys.
        need(depth(request) <= 128, "parse_error", "This nests too deep.")
    except (ValueError, RecursionError, EipError):
        return reply | failure(EipError("parse_error", "This is not JSON.", {}))
    try:
        id_ = request.get("id") if isinstance(request, dict) else None
        usable = type(id_) is int and -(2**63) <= id_ < 2**63
        usable |= type(id_) is str and 1 <= len(id_.encode()) <= 128
        need(usable, "invalid_request", "There is no usable id.")
        method, params, key = map(request.get, ("method", "params", "eip_session"))
        reply |= {"id": id_} | ({"eip_session": key} if isinstance(key, str) else {})
        fits = request.get("jsonrpc") == "2.0" and (type(method), type(params)) == (str, dict)
        fits &= all(len(pairs) == len(dict(pairs)) for pairs in objects)
        fits &= all(k in reply or not k.startswith("eip_") for k in request)
        need(fits, "invalid_request", "The envelope is malformed.")
        need(not first or method == "initialize", "not_initialized", "Initialize first.")  # CAR-1
        need(first or method != "initialize", "already_initialized", "Initialize only once.")
        need(method in METHODS, "method_not_found", "There is no such method.")
        scope = "device" if key is None else "session"
        need(METHODS[method]["scope"] == scope, "invalid_request", f"This is no {scope} method.")
        need(method in OFFERED, "unsupported", "This method is not on offer.")
        oldest = time.monotonic() - LIFECYCLE["idle_timeout_ms"] / 1000
        for expired in [k for k in SESSIONS if SESSIONS[k].used < oldest]:  # SES-6
            del SESSIONS[expired]
        if session := SESSIONS.get(key):
            session.used = time.monotonic()
        return reply | dispatch(method, params, session)
    except Exception as cause:
        return reply | failure(cause)


def receive() -> tuple[str, bytes]:
    """Reads one message (STD-1). Every fault, raised or checked, exits with 1 (STD-2)."""
    lines: list[str] = []
    while (line := sys.stdin.buffer.readline(4096)) != b"\r\n":
        if not line.endswith(b"\r\n") or len(lines) == 32 or len("".join(lines)) + len(line) > 8192:
            sys.exit("The head is malformed." if line or lines else 0)
        lines.append(line.decode().lower())
    head = {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}
    size, media = head["content-length"], head.get("content-type", "application/json")
    fits = re.fullmatch("0|[1-9][0-9]*", size) and int(size) <= LIMITS["max_request_bytes"]
    banned = any(re.fullmatch("authorization|(content|transfer)-encoding|eip-.*", k) for k in head)
    if not fits or banned or len(head) < len(lines) or not re.fullmatch(MEDIA, media):
        sys.exit("A header is not allowed.")
    if len(body := sys.stdin.buffer.read(int(size))) < int(size):
        sys.exit("The input ends inside a message.")
    return media, body


def main() -> None:
    config = json.loads(Path(sys.argv[sys.argv.index("--config") + 1]).read_bytes())
    for key, value in (config.pop("limits", {}) | config).items():
        if table := next((t for t in (LIMITS, COUNTS, LIFECYCLE) if key in t), None):
            table[key] = value
        elif key != "full_control":
            sys.exit(f"The key {key} is unknown.")
    if not (id_file := Path(os.environ["A13N_ENVD_STATE_DIR"], "device-id")).exists():  # DEV-2
        id_file.parent.mkdir(parents=True, exist_ok=True)
        id_file.write_text(token_hex(16))
    boundary: Json = {"sandbox": {"mode": "disabled"}, "egress": "inherit", "backend": "native"}
    boundary["privilege_gain_blocked"] = False
    boundary["policy_digest"] = sha256(canonical(boundary)).hexdigest()  # DEV-4
    DEVICE.update(device_id=id_file.read_text(), generation=randbits(63) + 1, boundary=boundary)
    for number in (signal.SIGTERM, signal.SIGINT):  # STD-3
        signal.signal(number, lambda *_: sys.exit(0))
    signal.alarm(30)  # A host that stays silent is dropped (CAR-1).
    for index in count():
        media, body = receive()
        signal.alarm(0)
        if "json" not in media:
            sys.exit("This daemon has no transfers, and takes no data frame.")
        reply = answer(body.decode(), first=index == 0)
        data = canonical(reply)
        head = f"Content-Length: {len(data)}\r\nContent-Type: {media}\r\n\r\n"
        sys.stdout.buffer.write(head.encode() + data)
        sys.stdout.buffer.flush()
        if index == 0 and "result" not in reply:
            sys.exit("The host did not initialize.")


if __name__ == "__main__":
    main()
