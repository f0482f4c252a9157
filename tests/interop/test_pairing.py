"""`envd connect`, against the host side of a13n-harness."""

import asyncio
import contextlib
import json

from a13n_harness.providers.environment.remote_envd import pairing
from a13n_harness.providers.environment.remote_envd.connections import WebSocketEnvdConnections
from launch import ENVD, PIPE
from websockets.asyncio.server import serve


class Host:
    """The package has the values and the connections, and leaves HTTP to its user."""

    def __init__(self):
        self.connections = WebSocketEnvdConnections()
        self.pending, self.is_approved, self.asked = None, False, 0
        self.websocket_url, self.refusal = "/fleet/socket", None

    def answer(self, headers, body):
        self.asked += 1
        if self.refusal:
            return "403 Forbidden", json.dumps({"error": self.refusal})
        digest = pairing.credential_digest(headers["authorization"].removeprefix("Bearer "))
        request = pairing.PairingRequest.model_validate_json(body)
        self.pending = self.pending or pairing.PendingPairing.create(request, digest)
        assert self.pending.credential_digest == digest
        if self.is_approved:
            answer = pairing.PairingApproved(resource_id="r", websocket_url=self.websocket_url)
        else:
            answer = pairing.PairingPending(
                challenge=self.pending.challenge, approval_url="/approve", poll_after_seconds=1
            )
        return "200 OK", answer.model_dump_json()

    async def attach(self, socket):
        credential = socket.request.headers["authorization"].removeprefix("Bearer ")
        assert socket.request.path == "/fleet/socket"
        assert pairing.credential_matches(credential, self.pending.credential_digest)
        await self.connections.attach(self.pending.challenge.device_id, socket)

    async def route(self, reader, writer):
        """Answers pairing, and passes all else to the WebSocket server."""
        with contextlib.closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            line, *fields = head.decode().strip().split("\r\n")
            if line.startswith(f"POST /fleet{pairing.PAIRING_PATH} "):
                headers = {k.lower(): v for k, v in (field.split(": ", 1) for field in fields)}
                body = await reader.readexactly(int(headers["content-length"]))
                status, text = self.answer(headers, body)
                reply = f"HTTP/1.1 {status}\r\nContent-Length: {len(text)}\r\n\r\n{text}"
                return writer.write(reply.encode())
            behind = await asyncio.open_connection("127.0.0.1", self.socket_port)
            behind[1].write(head)
            await asyncio.gather(pump(reader, behind[1]), pump(behind[0], writer))


async def pump(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)


@contextlib.asynccontextmanager
async def hosting():
    host = Host()
    async with (
        asyncio.timeout(120),
        serve(host.attach, "127.0.0.1", 0, subprotocols=["eip.v1"]) as sockets,
        await asyncio.start_server(host.route, "127.0.0.1", 0) as front,
        host.connections,
    ):
        host.socket_port = sockets.sockets[0].getsockname()[1]
        yield host, f"http://127.0.0.1:{front.sockets[0].getsockname()[1]}/fleet"


@contextlib.asynccontextmanager
async def connect(folder, *arguments):
    process = await asyncio.create_subprocess_exec(
        ENVD, "connect", *arguments, "--state-dir", folder / "state", cwd=folder, stderr=PIPE
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


def test_it_pairs_once_and_offers_files_and_metrics(tmp_path):
    async def run():
        async with hosting() as (host, url):
            async with connect(tmp_path, url, "--host", "work", "--name", "Noor's box") as envd:
                code, link = [(await envd.stderr.readline()).decode().split()[-1] for _ in "12"]
                challenge = host.pending.challenge
                assert (code, challenge.name) == (challenge.verification_code, "Noor's box")
                assert link == url.replace("/fleet", "/approve")
                host.is_approved = True
                identity = {"expected_device_id": challenge.device_id, "timeout": 60}
                device = await host.connections.acquire_device(**identity)
                methods = device.descriptor.available_methods
                assert {"file.stat", "device.metrics"} <= set(methods)
                assert "shell.exec" not in methods
            while not device.is_closed:
                await asyncio.sleep(0.01)
            asked = host.asked
            async with connect(tmp_path, "work"):
                await host.connections.describe(**identity)
            assert host.asked == asked

    asyncio.run(run())


def test_a_refusal_or_a_foreign_socket_ends_it_and_keeps_the_credential(tmp_path):
    async def complaint(url):
        async with connect(tmp_path, url) as envd:
            said = await envd.stderr.read()
            assert await envd.wait() == 1
            return said.decode()

    async def run():
        async with hosting() as (host, url):
            host.is_approved, host.websocket_url = True, "ws://127.0.0.1:1/socket"
            assert "another host, port or TLS" in await complaint(url)
            # The host checks that the second request has the first one's credential.
            assert "another host, port or TLS" in await complaint(url)
            host.refusal = {"code": "closed", "message": "no new Devices"}
            assert "403 Forbidden: closed: no new Devices" in await complaint(url)

    asyncio.run(run())
