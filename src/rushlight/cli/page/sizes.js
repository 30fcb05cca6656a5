// Weights by layer: each module is a tile as wide as its share, above the modules inside it.

const TILE = 26;
const LETTERS_ACROSS = 160;
const NARROWEST_SHARE = 0.001;

/** Steps with no module, as in ExecuTorch's files, stand for themselves. */
function weightTree(steps) {
  const root = { name: "all", bytes: 0, children: new Map() };
  for (const step of steps.filter((each) => each.weight_bytes)) {
    const own = `${shortName(step)} at ${step.position}`;
    let node = root;
    node.bytes += step.weight_bytes;
    for (const name of step.module ? step.module.split(".", 64) : [own]) {
      if (!node.children.has(name)) {
        const path = node === root ? name : `${node.path}.${name}`;
        node.children.set(name, { name, path, step, bytes: 0, children: new Map(), parent: node });
      }
      node = node.children.get(name);
      node.bytes += step.weight_bytes;
    }
  }
  return root;
}

function showSizes(steps, onLeaf) {
  const root = weightTree(steps);
  const zoom = (focus) => {
    const [tiles, above] = [[], []];
    let rows = 0;
    const add = (node, row, left, width) => {
      const place = `top: ${row * TILE}px; left: ${100 * left}%; width: ${100 * width}%`;
      const share = `${((100 * node.bytes) / root.bytes).toFixed(1)}%`;
      const title = `${node.path ?? node.name}: ${sizeText(node.bytes)}, ${share}`;
      const style = `${place}; background: ${colourOf(node.name)}`;
      const labels = [`${node.name} · ${sizeText(node.bytes)}`, node.name];
      const label = labels.find((each) => each.length + 1.5 < width * LETTERS_ACROSS) ?? "";
      const tile = element("div", { class: "tile", title, style }, label);
      tile.onclick = () => (node.children.size ? zoom(node) : onLeaf(node.step));
      tiles.push(tile);
      rows = Math.max(rows, row + 1);
    };
    const addWithin = (node, row, left) => {
      if (node.bytes / focus.bytes < NARROWEST_SHARE) return;
      add(node, row, left, node.bytes / focus.bytes);
      for (const child of node.children.values()) {
        addWithin(child, row + 1, left);
        left += child.bytes / focus.bytes;
      }
    };
    for (let node = focus.parent; node; node = node.parent) above.unshift(node);
    above.forEach((node, row) => add(node, row, 0, 1));
    addWithin(focus, above.length, 0);
    byId("sizes").style.height = `${rows * TILE}px`;
    replace(byId("sizes"), tiles);
  };
  byId("sizes").parentElement.hidden = !root.bytes;
  if (root.bytes) zoom(root);
}
