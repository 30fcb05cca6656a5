// node latency.mjs SECONDS INPUTS FILE: prints the time of each call of a module or an ONNX file.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [seconds, described, file] = process.argv.slice(2);
const ARRAYS = { float32: Float32Array, int64: BigInt64Array };
const inputs = JSON.parse(described).map(([type, shape], number) => {
  return { type, shape, data: new ARRAYS[type](new Uint8Array(readFileSync(`${number}.bin`)).buffer) };
});

async function ours() {
  const model = await (await import(pathToFileURL(file))).load();
  return () => model.forward(...inputs);
}

async function peer() {
  const ort = createRequire(pathToFileURL(file))("onnxruntime-web");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(readFileSync(file), { executionProviders: ["wasm"] });
  const tensors = inputs.map(({ type, data, shape }) => new ort.Tensor(type, data, shape));
  const feed = Object.fromEntries(session.inputNames.map((name, number) => [name, tensors[number]]));
  return async () => (await session.run(feed))[session.outputNames[0]];
}

const call = await (file.endsWith(".onnx") ? peer() : ours());

async function times(duration) {
  const found = [];
  for (const end = performance.now() + 1e3 * duration; found.length < 5 || performance.now() < end; ) {
    const start = performance.now();
    await call();
    found.push((performance.now() - start) / 1e3);
  }
  return found;
}

await times(2 * seconds); // V8 optimises the functions that it finds hot
console.log((await times(seconds)).join("\n"));
writeFileSync("result.bin", (await call()).data);
