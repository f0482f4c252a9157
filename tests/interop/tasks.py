#!/usr/bin/env python3
"""The published Python client, as a program for `eip-conformance --client` to test.

It adds no retry of its own, so the results are that client's.
"""

import asyncio
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import a13n_envd_client as client
from a13n_envd_client.eip import v1 as eip

Task = dict[str, Any]


async def connect(task: Task) -> client.EIPSession:
    transport: client.EIPTransport
    if "command" in task:
        pipe = asyncio.subprocess.PIPE
        daemon = await asyncio.create_subprocess_exec(*task["command"], stdin=pipe, stdout=pipe)
        transport = client.StdioTransport.from_process(daemon)
    else:
        transport = client.HttpTransport(task["url"], task["token"])
    device = await client.EIPDeviceConnection.initialize(transport, expected_device_id=None)
    return await device.open_session()


def context() -> eip.EIPCallContext:
    return eip.EIPCallContext(operation_id=uuid.uuid4().hex)


async def size(session: client.EIPSession, path: str) -> int | None:
    params = eip.FileStatParams(context=context(), path=eip.EIPPath(path=path))
    return (await session.client.file_stat(params)).info.size_bytes


async def perform(session: client.EIPSession, task: Task) -> object:
    if task["task"] == "sizes":
        return await asyncio.gather(*(size(session, path) for path in task["paths"]))
    path = eip.EIPPath(path=task["path"])
    match task["task"]:
        case "append":
            mode = eip.FileWriteMode.APPEND
            await session.client.file_write_text(
                eip.FileWriteTextParams(context=context(), path=path, mode=mode, text=task["text"])
            )
        case "download":
            async with session.open_reader(path) as reader:
                Path(task["to"]).write_bytes(b"".join([chunk async for chunk in reader]))
        case "upload":
            async with session.open_writer(path, mode="upsert") as writer:
                await writer.write(Path(task["from"]).read_bytes())
                await writer.commit()
    return None


async def main() -> None:
    while line := await asyncio.to_thread(sys.stdin.readline):
        task = json.loads(line)
        answer: dict[str, object] = {"ok": None}
        try:
            if task["task"] == "connect":
                session = await connect(task)
            else:
                answer["ok"] = await perform(session, task)
        except client.EIPClientError as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)


asyncio.run(main())
