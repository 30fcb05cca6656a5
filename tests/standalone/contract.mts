// What the module and its types promise, checked on the model "ledger".
import { compile, load, ModelError } from "./ledger.mjs";

function same(found: ArrayLike<number>, ...wanted: number[]) {
  if (`${Array.from(found)}` !== `${wanted}`) throw new Error(`${Array.from(found)} is not ${wanted}`);
}

function refused(call: () => unknown, pattern: RegExp) {
  let said = "nothing was thrown";
  try {
    call();
  } catch (error) {
    said = error instanceof ModelError ? `${error.status} ${error.message}` : `${error}`;
  }
  if (!pattern.test(said)) throw new Error(said);
}

const compiled = await compile();
const [model, second] = [await load(compiled), await load(compiled)];
const one = Float32Array.of(1, 1);
const first = model.add(one);
same(model.add(one).data, 7, 8);
same(first.data, 6, 7);
same(second.add({ data: one, shape: [2] }).data, 6, 7);
model.reset();

const rows = model.look(BigInt64Array.of(3n, 1n));
same(rows.shape, 2, 2);
same(rows.data, 11, 13, 7, 9);
refused(() => model.look(BigInt64Array.of(2n ** 32n + 1n)), /^FAILED .*owner\.table.* 4294967297/);
refused(() => model.look(new BigInt64Array(7)), /^WRONG_SIZE .*\[up to 6\], but has \[7\]/);
refused(() => model.look(new BigInt64Array(0)), /^WRONG_SIZE .*from 1 to 6/);
refused(() => model.add(new Float32Array(3)), /^WRONG_SIZE .*needs 2 elements, but has 3/);
refused(() => model.add({ data: one, shape: [1, 2] }), /^WRONG_SIZE/);
// @ts-expect-error
refused(() => model.add(new Float64Array(2)), /^TypeError.*must be a Float32Array/);
// @ts-expect-error
refused(() => model.add(null), /^TypeError.*must be a Float32Array/);
// @ts-expect-error
refused(() => model.add(), /^TypeError.*takes 1 inputs/);
same(model.add(one).data, 6, 7);

const changed = Float32Array.of(1, 2, 3);
same(model.twice(changed).data, 12);
same(changed, 2, 4, 6);
model.seed(7);
second.seed(7);
same(model.noise(one).data, ...second.noise(one).data);
