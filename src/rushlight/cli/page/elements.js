// Strings only ever become text nodes, so a name from the model cannot become markup.

const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}

const element = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

const figure = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function replace(node, ...children) {
  node.replaceChildren();
  filled(node, {}, children);
}

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const most = (items, measure) => items.reduce((best, item) => Math.max(best, measure(item)), 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function sizeText(bytes) {
  const unit = [["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, scale]) => bytes >= scale);
  return unit ? `${(bytes / unit[1]).toFixed(1)} ${unit[0]}` : `${Math.round(bytes)} B`;
}

/** Layers that differ only in their numbers share a colour. */
function colourOf(name) {
  const letters = [...name.replace(/\d+/g, "")];
  const hue = letters.reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 359, 70);
  return `oklch(0.8 0.09 ${hue})`;
}
