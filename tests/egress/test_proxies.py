"""A company's network: its proxies, and resolvers that make addresses up."""

import base64
import contextlib
import http.server
import select
import socket
import socketserver
import ssl
import threading
from pathlib import Path
from urllib.parse import quote

import pytest
from rig import BEARER, CURL, must, sandboxed

LOGIN = "me:p>?~w>>?"
BASIC = base64.b64encode(LOGIN.encode()).decode()
GREETED = """python3 -c 'import socket
print(socket.create_connection(("{}", 2222)).recv(5).decode())'"""


def splice(client, port, agreement):
    """Every name is the same server. One that speaks first is heard along with the agreement."""
    with socket.create_connection(("11.0.0.1", port)) as server, contextlib.suppress(OSError):
        client.sendall(agreement + (server.recv(6) if port == 2222 else b""))
        while True:
            ready = select.select([client, server], [], [])[0][0]
            if not (data := ready.recv(1 << 16)):
                return
            (server if ready is client else client).sendall(data)


class Http(http.server.BaseHTTPRequestHandler):
    """As Squid, it gives no tunnel to port 80, and its page for an error quotes the request."""

    protocol_version = "HTTP/1.1"

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text.encode())

    def answer(self):
        self.server.asked.append(f"{self.command} {self.path}")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        if self.headers.get_all("Proxy-Authorization") != [f"Basic {BASIC}"]:
            self.reply(407, "")
        elif self.path.endswith((":80", "/denied")):
            self.reply(403, f"{self.headers} {quote(str(self.headers), safe='')}")
        elif self.command == "CONNECT":
            splice(self.connection, int(self.path.split(":")[1]), b"HTTP/1.1 200 OK\r\n\r\n")
            self.close_connection = True
        else:
            self.reply(200, f"{self.headers['Host']} {body}\n")

    do_CONNECT = do_GET = do_POST = do_TRACE = answer


class Socks(socketserver.StreamRequestHandler):
    def counted(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def handle(self):
        assert self.rfile.read(1) == b"\5" and 2 in self.counted()
        self.wfile.write(b"\5\2")
        assert self.rfile.read(1) == b"\1"
        assert b":".join([self.counted(), self.counted()]) == LOGIN.encode()
        self.wfile.write(b"\1\0")
        assert self.rfile.read(4) == b"\5\1\0\3"
        name, port = self.counted().decode(), int.from_bytes(self.rfile.read(2), "big")
        self.server.asked.append(f"{name}:{port}")
        splice(self.connection, port, b"\5\0\0\1" + bytes(6))


@pytest.fixture
def proxy(world, monkeypatch):
    """Starts one with that scheme, and gives the list of what it is asked."""

    def start(scheme, login=LOGIN):
        server = socketserver.ThreadingTCPServer(
            ("127.0.0.1", 0), Http if "http" in scheme else Socks
        )
        server.asked, server.daemon_threads = [], True
        if scheme == "https":
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(world.folder / "cert.pem", world.folder / "key.pem")
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.callback(server.server_close)
        servers.callback(server.shutdown)
        place = f"{quote(login, safe=':')}@localhost:{server.server_address[1]}"
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{place}")
        return server.asked

    with contextlib.ExitStack() as servers:
        yield start


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_plain_http_goes_as_requests_and_the_rest_by_connect(world, proxy, scheme):
    asked = proxy(scheme)
    script = f"""
        env | grep -i proxy || true; ! {CURL} private.test || exit 9
        {CURL} -d sent -w '%{{num_connects}}\n' unknown.test/a?b unknown.test/c
        {CURL} {BEARER} https://api.test/large | wc -c
        {CURL} https://other.test/open
        {GREETED.format("unknown.test")}
        {GREETED.format("other.test")}
    """
    size = (4 << 20) + len(world.secret)
    assert must(sandboxed(script, *world.with_secret())) == (
        f"unknown.test sent\n1\nunknown.test sent\n0\n{size}\nopenhello\nhello\n"
    )
    assert asked == [
        "POST http://unknown.test/a?b",
        "POST http://unknown.test/c",
        "CONNECT api.test:443",
        "CONNECT other.test:443",
        "CONNECT unknown.test:2222",
    ]


def test_a_request_goes_only_to_the_host_that_was_allowed(proxy):
    asked = proxy("http")
    script = f"""
        {CURL} -H 'Host: private.test' -H 'Proxy-Authorization: mine' api.test/a
        {CURL} --proxy api.test:80 private.test/b
        ! {CURL} --proxytunnel --proxy api.test:80 private.test/c
    """
    assert must(sandboxed(script, "--allow-host", "api.test")) == "api.test \n" * 2
    assert asked == ["GET http://api.test/a", "GET http://api.test/b"]


def test_the_proxys_login_does_not_come_back(proxy):
    proxy("http")
    printed = must(sandboxed(f"{CURL} api.test/denied; {CURL} -X TRACE api.test"))
    assert "Basic hidden" in printed and "Basic%20hidden" in printed and BASIC[:6] not in printed
    assert "the gateway: blocked" in printed


@pytest.mark.parametrize("scheme", ["socks5", "socks5h"])
def test_socks_carries_every_port(world, proxy, scheme):
    asked = proxy(scheme)
    script = f"""
        ! {CURL} private.test || exit 9
        {CURL} unknown.test/open; {CURL} {BEARER} -fo /tmp/echo https://api.test/echo
        {GREETED.format("other.test")}
    """
    assert must(sandboxed(script, *world.with_secret())) == "openhello\n"
    assert asked == ["unknown.test:80", "api.test:443", "other.test:2222"]


@pytest.mark.parametrize(
    ("scheme", "login", "more", "told"),
    [
        ("http", "me:wrong", "", "407 Proxy Authentication Required; give USER:PASSWORD@"),
        ("http", LOGIN, "-H 'Upgrade: websocket'", "it answered 403"),
        ("https", LOGIN, "", "give that one with --ca-file"),
        ("socks4", LOGIN, "", "must begin with http://, https:// or socks5://"),
    ],
)
def test_a_proxy_that_fails_is_a_502_with_the_cause(proxy, scheme, login, more, told):
    proxy(scheme, login)
    done = sandboxed(f"{CURL} -w %{{http_code}} {more} api.test")
    assert must(done).endswith("\n502") and told in done.stdout and told in done.stderr
    assert login not in done.stdout + done.stderr


def test_made_up_addresses_count_only_if_the_resolver_makes_all_up(world):
    assert "private network" in sandboxed(f"{CURL} made-up.test/open").stderr
    hosts = Path(world.folder, "hosts")
    usual = hosts.read_text()
    hosts.write_text(usual + "198.18.0.9 example.com\n")
    try:
        script = f"{CURL} made-up.test/open; ! {CURL} 198.18.0.7/open made-up.internal/open"
        assert must(sandboxed(script)) == "open"
        greeted = GREETED.format("made-up.test")
        assert "--allow-host made-up.test:2222 would allow it" in sandboxed(greeted).stderr
        assert must(sandboxed(greeted, "--allow-host", "made-up.test:2222")) == "hello\n"
    finally:
        hosts.write_text(usual)
