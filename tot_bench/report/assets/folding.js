// Chooses the visible nodes of an episode. The set always contains the ancestors of its members.

const OUTLINE_NODES = 15;
const OUTLINE_CHILDREN = 6;
const EXPAND_BATCH_SIZE = 100;

/** Return "correct" or "solvable" according to the oracle, or null. */
function getOracleMark({ oracle_solved, solvable, finished }) {
  if (oracle_solved) return "correct";
  return solvable && !(finished && oracle_solved === false) ? "solvable" : null;
}

function addWithAncestors(shown, node) {
  const stack = [node];
  while (stack.length) {
    const next = stack.pop();
    if (!shown.has(next)) stack.push(...next.parents);
    shown.add(next);
  }
}

/**
 * Choose the submitted path, then expanded nodes, then the highest-scoring nodes.
 * With the oracle, the failure node and solvable nodes have priority.
 */
function chooseVisibleNodes({ nodes, blamed }, withOracle) {
  if (nodes.length <= 1.5 * OUTLINE_NODES) return new Set(nodes);
  const shown = new Set(nodes.filter((node) => node.submitted));
  if (withOracle && blamed) addWithAncestors(shown, blamed);
  const limit = shown.size + OUTLINE_NODES;
  // Prioritize only one solvable child per node, since more would overstate their frequency.
  const prioritized = new Set(withOracle ? nodes.map((node) => node.children.find(getOracleMark)) : []);
  const ranked = nodes.toSorted(
    (a, b) => prioritized.has(b) - prioritized.has(a) || b.expanded - a.expanded || (b.score ?? 0) - (a.score ?? 0),
  );
  const fullParents = new Set();
  for (const node of ranked) {
    if (shown.size >= limit) break;
    const [parent] = node.parents;
    if (shown.has(node) || fullParents.has(parent)) continue;
    addWithAncestors(shown, node);
    if (parent.children.filter((child) => shown.has(child)).length >= OUTLINE_CHILDREN) fullParents.add(parent);
  }
  // A stub for one child would take as much space as the child.
  for (const node of [...shown]) {
    const hidden = listCollapsedChildren(node, shown);
    if (hidden.length === 1) addWithAncestors(shown, hidden[0]);
  }
  return shown;
}

const listCollapsedChildren = (node, shown) => node.children.filter((child) => !shown.has(child) && child.parents[0] === node);

function expandChildren(node, shown) {
  for (const child of listCollapsedChildren(node, shown).slice(0, EXPAND_BATCH_SIZE)) addWithAncestors(shown, child);
}
