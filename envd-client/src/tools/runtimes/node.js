// The runtime `node`. It runs in the guest, and needs no package.
//
// It is two processes. The child runs the code. The parent alone writes to the host: it passes on
// the child's messages, and wraps all that the child prints, so that no output can pass for one.

"use strict";

const fs = require("node:fs");
const readline = require("node:readline");

const FROM_HOST = 3;
const TO_HOST = 4;
const MAX_TEXT = 1 << 18;
const MAX_PICTURE_BYTES = 3_750_000;
const PNG = Buffer.from("\x89PNG", "latin1");

function write(line) {
  const bytes = Buffer.from(`${line}\n`);
  for (let at = 0; at < bytes.length; ) at += fs.writeSync(TO_HOST, bytes, at);
}

function send(type, fields) {
  // The host refuses half of a surrogate pair, and a round trip through UTF-8 replaces it.
  const whole = (_, value) => (typeof value === "string" ? Buffer.from(value).toString() : value);
  write(JSON.stringify({ type, ...fields }, whole));
}

function shortened(text) {
  if (text.length <= MAX_TEXT) return text;
  const [start, end] = [text.slice(0, MAX_TEXT / 2), text.slice(-MAX_TEXT / 2)];
  return `${start}[${text.length - MAX_TEXT} characters]${end}`;
}

function relay() {
  process.on("SIGINT", () => {});
  const child = require("node:child_process").spawn(process.execPath, process.execArgv, {
    stdio: ["ignore", "pipe", "pipe", FROM_HOST, "pipe"],
    env: { ...process.env, EIP_RUNTIME_CHILD: "1" },
  });
  for (const name of ["stdout", "stderr"]) {
    child[name].setEncoding("utf8").on("data", (text) => send(name, { text }));
  }
  // Within one more turn of the loop, all that was printed earlier has been read.
  const afterOutput = (step) => setImmediate(() => setImmediate(step));
  const messages = readline.createInterface({ input: child.stdio[TO_HOST] });
  messages.on("line", (line) => afterOutput(() => write(line)));
  child.on("exit", (code, signal) => {
    const { signals } = require("node:os").constants;
    afterOutput(() => process.exit(code ?? 128 + signals[signal]));
  });
}

// The inspector's console mode has a top-level `await`, and lets a name be declared again.
function evaluator() {
  const inspector = new (require("node:inspector").Session)();
  inspector.connect();
  const post = (method, params) =>
    new Promise((resolve, reject) => {
      inspector.post(method, params, (error, reply) => (error ? reject(error) : resolve(reply)));
    });
  const fetch = ({ objectId, unserializableValue, value }) => {
    let fetched;
    globalThis[Symbol.for("eip")] = (given) => void (fetched = given);
    inspector.post("Runtime.evaluate", { expression: "globalThis", objectGroup: "eip" }, (_, it) =>
      inspector.post("Runtime.callFunctionOn", {
        objectId: it.result.objectId,
        functionDeclaration: "function (value) { this[Symbol.for('eip')](value) }",
        arguments: [{ objectId, unserializableValue, value }],
      }),
    );
    inspector.post("Runtime.releaseObjectGroup", { objectGroup: "eip" });
    return fetched;
  };
  return async (code, name) => {
    const expression = `${code}\n//# sourceURL=${name}`;
    const params = { expression, replMode: true, awaitPromise: true, objectGroup: "eip" };
    const { result, exceptionDetails } = await post("Runtime.evaluate", params);
    if (exceptionDetails) throw fetch(exceptionDetails.exception ?? result);
    return fetch(result);
  };
}

function serve() {
  const { inspect } = require("node:util");
  const vm = require("node:vm");
  const evaluate = evaluator();
  const calls = new Map();
  let [executions, lastCall, interrupt] = [0, 0, null];

  const call = (tool, given = {}) =>
    new Promise((resolve, reject) => {
      if (!interrupt) throw new Error("a tool can be called only during an execution");
      send("call", { id: ++lastCall, tool, arguments: given });
      const failed = (text) => reject(Object.assign(new Error(text), { name: "ToolError" }));
      calls.set(lastCall, ({ text, is_error }) => (is_error ? failed(text) : resolve(text)));
    });

  // Only the frames of the code itself say anything to its author.
  const described = (error) =>
    inspect(error).replace(/\n +at (?!.*execution-\d).*(node:|\[eval\]|eval at |<anonymous>).*?( \{)?$/gm, "$2");

  const shown = (value) => {
    if (!Buffer.isBuffer(value) || !value.subarray(0, 4).equals(PNG)) {
      return value === undefined ? null : shortened(inspect(value));
    }
    if (value.length > MAX_PICTURE_BYTES) return `a picture of ${value.length} bytes, too large to show`;
    send("picture", { data: value.toString("base64") });
    return null;
  };

  async function execute({ code, settings }) {
    Reflect.set(globalThis, "settings", settings);
    const done = {};
    try {
      const value = await new Promise((resolve, reject) => {
        interrupt = () => reject("It was waiting, and what it waited for may still go on.");
        globalThis[Symbol.for("eip.start")] = () => {
          send("running");
          evaluate(code, `execution-${++executions}`).then(resolve, reject);
        };
        // A listener could not run while the code does.
        vm.runInThisContext("globalThis[Symbol.for('eip.start')]()", {
          breakOnSigint: true,
          displayErrors: false,
        });
      });
      done.value = shown(value);
    } catch (error) {
      done.error = shortened(typeof error === "string" ? error : described(error));
    }
    interrupt = null;
    send("done", done);
  }

  delete process.env.EIP_RUNTIME;
  delete process.env.EIP_RUNTIME_CHILD;
  process.execArgv = [];
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  process.on("SIGINT", () => interrupt?.());
  process.on("uncaughtException", (error) => console.error(`Uncaught ${described(error)}`));
  const isTool = (name) => typeof name === "string" && name !== "then";
  Object.assign(globalThis, {
    tools: new Proxy({}, { get: (_, name) => (isTool(name) ? (it) => call(name, it) : undefined) }),
    output: (keys) => send("output", { output: { ...keys } }),
  });
  const input = new (require("node:net").Socket)({ fd: FROM_HOST, writable: false });
  const requests = readline.createInterface({ input });
  requests.on("close", () => process.exit());
  requests.on("line", (line) => {
    const message = JSON.parse(line);
    if (message.type === "execute") return void execute(message);
    calls.get(message.id)?.(message);
    calls.delete(message.id);
  });
}

if (process.env.EIP_RUNTIME_CHILD) serve();
else relay();
