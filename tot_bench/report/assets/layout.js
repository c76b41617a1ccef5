// Lays out boxes from left to right. A box has `width`, `height` and `parents`; the layout sets its center, `x` and `y`.

const COLUMN_GAP = 42;
const ROW_GAP = 5;
const MARGIN = 18;
const MAX_DAGRE_BOXES = 300; // dagre's time is superlinear; the tree layout's is linear

/** Position `boxes` (parents before children). Return the drawing's size and the center of each column. */
function layOut(boxes) {
  const hasMerges = boxes.some((box) => box.parents.length > 1);
  (hasMerges && boxes.length <= MAX_DAGRE_BOXES ? layOutGraph : layOutTree)(boxes);

  const widths = [];
  for (const box of boxes) widths[box.depth] = Math.max(widths[box.depth] ?? 0, box.width);
  const lefts = widths.reduce((offsets, width) => [...offsets, offsets.at(-1) + width + COLUMN_GAP], [MARGIN]);
  const top = boxes.reduce((min, box) => Math.min(min, box.y - box.height / 2), Infinity);
  for (const box of boxes) {
    if (box.node) box.width = widths[box.depth];
    box.x = lefts[box.depth] + box.width / 2;
    box.y += MARGIN - top;
  }
  return {
    columns: widths.map((width, depth) => lefts[depth] + width / 2),
    width: lefts.at(-1) - COLUMN_GAP + MARGIN,
    height: boxes.reduce((max, box) => Math.max(max, box.y + box.height / 2), 0) + MARGIN,
  };
}

function layOutTree(boxes) {
  const findTreeParent = (box) => box.parents.find((parent) => parent.depth === box.depth - 1);
  const children = Map.groupBy(boxes, findTreeParent);
  const getSeparation = (a, b) => (a.data.height + b.data.height) / 2 + ROW_GAP * (a.parent === b.parent ? 1 : 3);
  const tree = d3.tree().nodeSize([1, 1]).separation(getSeparation);
  for (const { data, x } of tree(d3.hierarchy(boxes[0], (box) => children.get(box)))) data.y = x;
}

function layOutGraph(boxes) {
  const graph = new dagre.graphlib.Graph().setGraph({ rankdir: "LR", nodesep: 2 * ROW_GAP, edgesep: ROW_GAP });
  const names = new Map(boxes.map((box, position) => [box, String(position)]));
  for (const [box, name] of names) {
    graph.setNode(name, { width: box.width, height: box.height });
    // Lengths that follow from depths keep each box in the column of its depth.
    for (const parent of box.parents) graph.setEdge(names.get(parent), name, { minlen: box.depth - parent.depth });
  }
  dagre.layout(graph);
  for (const [box, name] of names) box.y = graph.node(name).y;
}

function buildEdgePath(from, to) {
  const [start, end] = [from.x + from.width / 2, to.x - to.width / 2];
  const middle = (start + end) / 2;
  return `M${start},${from.y}C${middle},${from.y} ${middle},${to.y} ${end},${to.y}`;
}
