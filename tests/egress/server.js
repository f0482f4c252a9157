// The servers of a small Internet. `node server.js FOLDER` serves FOLDER/www to whoever has $SECRET.

const { spawn } = require("node:child_process");
const crypto = require("node:crypto");
const fs = require("node:fs");
const zlib = require("node:zlib");

const [folder, secret] = [process.argv[2], process.env.SECRET];
const note = (fields) => fs.appendFileSync(`${folder}/seen`, JSON.stringify(fields) + "\n");

function hasSecret({ authorization = "" }) {
  const login = authorization.startsWith("Basic ") && Buffer.from(authorization.slice(6), "base64").toString();
  return (login ? login.split(":")[1] : authorization.replace("Bearer ", "")) === secret;
}

function git(request, response, url) {
  const env = {
    ...process.env,
    GIT_PROJECT_ROOT: `${folder}/www`,
    GIT_HTTP_EXPORT_ALL: "1",
    REMOTE_USER: "agent",
    REQUEST_METHOD: request.method,
    PATH_INFO: url.pathname,
    QUERY_STRING: url.search.slice(1),
    CONTENT_TYPE: request.headers["content-type"] ?? "",
  };
  const [backend, chunks] = [spawn("git", ["http-backend"], { env }), []];
  request.pipe(backend.stdin);
  backend.stdout.on("data", (chunk) => chunks.push(chunk)).on("end", () => {
    const all = Buffer.concat(chunks);
    const end = all.indexOf("\r\n\r\n");
    response.setHeader("content-type", /Content-Type: (.*)/.exec(all.subarray(0, end))[1]);
    response.end(all.subarray(end + 4));
  });
}

const waiting = [];
const pages = {
  "/echo": (request, response) => {
    response.setHeader("x-echo", request.headers.authorization);
    response.end(`${request.headers.authorization} over ${request.httpVersion}`);
  },
  "/large": (_, response) => {
    const body = Buffer.concat([Buffer.alloc(4 << 20, "."), Buffer.from(secret)]);
    response.writeHead(200, { "content-length": body.length }).end(body);
  },
  "/gzip": (_, response) =>
    response.writeHead(200, { "content-encoding": "gzip" }).end(zlib.gzipSync(`${".".repeat(1 << 20)}${secret}`)),
  "/brotli": (_, response) =>
    response.writeHead(200, { "content-encoding": "br" }).end(zlib.brotliCompressSync(secret)),
  "/redirect": (_, response) => response.writeHead(302, { location: "https://other.test/open" }).end(),
  // It answers each message of a stream, and ends with trailers.
  "/grpc": (request, response) => {
    response.writeHead(200, { "content-type": "application/grpc" });
    const text = Buffer.from(secret + secret[0]);
    request.on("data", () => response.write(Buffer.concat([Buffer.from([0, 0, 0, 0, text.length]), text])));
    request.on("end", () => {
      response.addTrailers({ "grpc-status": "0", "grpc-message": secret });
      response.end();
    });
  },
  // The rest is sent only once the first event has arrived, and a secret is cut between the two.
  "/events": (_, response) => {
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write(`data: first\n\n${secret.slice(0, 9)}`);
    waiting.push(() => response.end(`${secret.slice(9)}\n`));
  },
  "/go-on": (_, response) => {
    waiting.splice(0).forEach((finish) => finish());
    response.end();
  },
};

function serve(request, response) {
  const url = new URL(request.url, "https://any");
  note({ path: url.pathname, authorization: request.headers.authorization });
  if (url.pathname === "/open") return response.end("open");
  if (!hasSecret(request.headers)) return response.writeHead(401, { "www-authenticate": 'Basic realm="x"' }).end();
  if (pages[url.pathname]) return pages[url.pathname](request, response);
  if (url.pathname.includes(".git/")) return git(request, response, url);
  const isFolder = url.pathname.endsWith("/");
  fs.readFile(`${folder}/www${url.pathname}${isFolder ? "index.html" : ""}`, (error, content) =>
    response.writeHead(error ? 404 : 200, isFolder ? { "content-type": "text/html" } : {}).end(content),
  );
}

// It answers each message with the secret, in two frames.
function upgrade(request, socket) {
  if (!hasSecret(request.headers) || request.headers["sec-websocket-extensions"]) return socket.destroy();
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = crypto.createHash("sha1").update(key).digest("base64");
  socket.write(
    `HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`,
  );
  const frame = (first, text) => Buffer.concat([Buffer.from([first, text.length]), Buffer.from(text)]);
  socket.on("error", () => {}).on("data", (data) => {
    if (data[0] === 0x88) return socket.end(Buffer.from([0x88, 2, 3, 232]));
    socket.write(Buffer.concat([frame(0x01, secret.slice(0, 9)), frame(0x80, secret.slice(9) + secret[0])]));
  });
}

const tls = { key: fs.readFileSync(`${folder}/key.pem`), cert: fs.readFileSync(`${folder}/cert.pem`), allowHTTP1: true };
const secure = () => require("node:http2").createSecureServer(tls, serve).on("upgrade", upgrade);
const greeter = require("node:net").createServer((socket) => {
  socket.on("error", () => {}).write("hello\n");
  socket.pipe(socket);
});
const servers = { 80: require("node:http").createServer(serve), 443: secure(), 8443: secure(), 2222: greeter };
const listening = Object.entries(servers).map(([port, server]) => {
  server.on("connection", (socket) => note({ connection: socket.localAddress }));
  return new Promise((done) => server.listen(port, "0.0.0.0", done));
});
Promise.all(listening).then(() => console.log("ready"));
