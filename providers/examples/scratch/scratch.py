"""A provider in one file: each environment is a scratch folder on this machine."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path


def reply(kind: str, **fields: object) -> None:
    print(json.dumps({"type": kind, **fields}), flush=True)


def log(message: str, **fields: object) -> None:
    print(json.dumps({"level": "info", "message": message, **fields}), file=sys.stderr)


def main() -> None:
    request = json.loads(sys.stdin.readline())
    configuration, state = request["configuration"], request["state"]
    folder = Path(state["folder"]) if state and os.path.isdir(state["folder"]) else None

    match request["step"]:
        case "setup" if folder:
            reply("done", arrival="found")
        case "setup" if request["is_external"]:
            reply("failed", category="missing", message="there is no folder to borrow")
        case "setup":
            made = tempfile.mkdtemp(prefix="scratch-", dir=configuration.get("parent"))
            reply("state", state={"folder": made})
            log("made a folder", folder=made)
            reply("done", arrival="replaced" if state else "created")
        case "connect":
            os.chdir(state["folder"])
            reply("done")
            os.execlp(configuration.get("daemon", "envd"), "envd", "stdio")
        case "status":
            reply("done", status="running" if folder else "absent")
        case "destroy":
            if folder:
                shutil.rmtree(folder)
            reply("done")


main()
