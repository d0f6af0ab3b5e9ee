// Runs onnxruntime-web's WebAssembly backend for web.py. Usage: node web.mjs THREAD_COUNT MARKER
//
// A request on stdin is a 4-byte length, that much JSON, and the buffers that its `byteCounts` lists. A response on
// stdout is a line of MARKER and JSON, and its buffers. The runtime writes its own lines there too.
import { readFileSync, readSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { Worker } from "node:worker_threads";

const [threadCount, marker] = process.argv.slice(2);
const ARRAY_TYPES = {
  bool: Uint8Array,
  float16: Float16Array,
  float32: Float32Array,
  float64: Float64Array,
  int4: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint4: Uint8Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};
// A run blocks the main thread, so another thread ends this process if the parent is killed during one.
const WATCHDOG = `const parentId = process.ppid;
  setInterval(() => {
    try { if (process.ppid === parentId) return process.kill(parentId, 0); } catch {}
    process.kill(process.pid, "SIGKILL");
  }, 500);`;

const sessions = new Map();
let ort;

function readBytes(byteCount) {
  const bytes = new Uint8Array(byteCount);
  for (let offset = 0; offset < byteCount; ) {
    offset += readSync(0, bytes, offset, Math.min(byteCount - offset, 1 << 30)) || process.exit();
  }
  return bytes;
}

function writeBytes(bytes) {
  return new Promise((resolve) => process.stdout.write(bytes, resolve));
}

function decodeFeeds(specs, buffers) {
  const decodeTensor = ({ type, dims, strings }, bytes) => {
    if (!strings && !ARRAY_TYPES[type]) throw new Error(`its JavaScript API has no tensors of type ${type}`);
    return new ort.Tensor(type, strings ?? new ARRAY_TYPES[type](bytes.buffer), dims);
  };
  return Object.fromEntries(specs.map((spec, index) => [spec.name, decodeTensor(spec, buffers[index])]));
}

function readClock() {
  if (threadCount !== "1" || process.platform === "win32") return performance.now() / 1e3;
  process.cpuUsage(); // makes Linux account the running time slice; otherwise the resolution is a scheduler tick
  const { user, system } = process.threadCpuUsage();
  return (user + system) / 1e6;
}

const handlers = {
  start() {
    // Resolves as a script in the working directory would, including NODE_PATH.
    ort = createRequire(join(process.cwd(), "index.js"))("onnxruntime-web");
    ort.env.logLevel = "fatal";
    ort.env.wasm.numThreads = Number(threadCount);
    return { version: ort.env.versions.web, nodeVersion: process.versions.node };
  },

  async open({ key, path, weightsPaths, options }, [bytes]) {
    const externalData = Object.entries(weightsPaths).map(([name, file]) => ({ path: name, data: readFileSync(file) }));
    const allOptions = { ...options, executionProviders: ["wasm"], logSeverityLevel: 4, externalData };
    sessions.set(key, await ort.InferenceSession.create(path ? readFileSync(path) : bytes, allOptions));
  },

  async run({ key, specs }, buffers) {
    const session = sessions.get(key);
    const outputs = await session.run(decodeFeeds(specs, buffers), { logSeverityLevel: 4 });
    const tensors = session.outputNames.map((name) => outputs[name]);
    return {
      specs: tensors.map(({ type, dims, data }) => ({ type, dims, strings: type === "string" ? data : null })),
      buffers: tensors.map(({ data }) => new Uint8Array(data.buffer ?? 0, data.byteOffset, data.byteLength)),
    };
  },

  async time({ key, specs, runCount }, buffers) {
    const feeds = decodeFeeds(specs, buffers);
    const seconds = [];
    while (seconds.length < runCount) {
      const start = readClock();
      await sessions.get(key).run(feeds, { logSeverityLevel: 4 });
      seconds.push(readClock() - start);
    }
    return { seconds };
  },

  endProfiling({ key }) {
    sessions.get(key).endProfiling();
  },
};

async function handleRequest(request, buffers) {
  try {
    for (const key of request.releasedKeys) {
      await sessions.get(key)?.release();
      sessions.delete(key);
    }
    return (await handlers[request.action](request, buffers)) ?? {};
  } catch (error) {
    const isCrash = error instanceof WebAssembly.RuntimeError; // a trap, which leaves the memory inconsistent
    return { error: String(error?.message ?? error), code: error?.code, isCrash };
  }
}

process.on("SIGINT", () => {}); // the parent handles Ctrl-C
new Worker(WATCHDOG, { eval: true }).unref();
for (;;) {
  const headerLength = new DataView(readBytes(4).buffer).getUint32(0);
  const request = JSON.parse(new TextDecoder().decode(readBytes(headerLength)));
  const { buffers = [], ...response } = await handleRequest(request, request.byteCounts.map(readBytes));
  const byteCounts = buffers.map((bytes) => bytes.length);
  await writeBytes(`\n${marker}${JSON.stringify({ ...response, byteCounts })}\n`);
  for (const bytes of buffers) await writeBytes(bytes);
}
