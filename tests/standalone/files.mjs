// Calls a module as the C example does: node files.mjs NAME TYPES... -- INPUTS... RESULTS...
import { readFileSync, writeFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [name, ...rest] = process.argv.slice(2);
const [types, paths] = [rest.slice(0, rest.indexOf("--")), rest.slice(rest.indexOf("--") + 1)];
const model = await (await import(pathToFileURL(`${name}.mjs`))).load();
const result = model.forward(
  ...types.map((type) => new globalThis[type](new Uint8Array(readFileSync(paths.shift())).buffer)),
);
for (const { data } of result.data ? [result] : Object.values(result)) writeFileSync(paths.shift(), data);
