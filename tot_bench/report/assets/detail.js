// The detail panel of a node: its search state, its oracle information and its requests.

const MAX_VISIBLE_COMPLETIONS = 5;
const FINISH_REASON_LABELS = { length: "truncated", filtered: "filtered", unanswered: "unanswered", cancelled: "cancelled" };
const RECONSTRUCTED_PREFIX = "(reconstructed from the logs)\n"; // as in tasks/crosswords/replay.py
const RECONSTRUCTED_NOTE = "Reconstructed: the logs keep only sums and counts, so these proposals and verdicts are not the model's own text.";

const isReconstructed = (text, episode) => episode.source === "replayed" && text.startsWith(RECONSTRUCTED_PREFIX);

/** Render the panel's contents. `onSelect` is called with a linked node that the user clicks. */
function renderNodeDetail(node, episode, onSelect) {
  const state = [
    node.submitted && "on the submitted path",
    node.pruned && "pruned",
    node.repeat && "duplicate state",
  ].filter(Boolean);
  const basis = node.raw_score != null ? "by the scorer" : node.verdicts ? formatCount(node.verdicts, "value sample") : "by the verifier";
  const oracle = createDefinitionList([
    ["Still solvable", node.solvable == null || node.finished ? null : node.solvable ? "yes" : "no"],
    ["Solvable next moves", formatNumber(node.good_moves)],
    ["First unsolvable step", formatNumber(node.dead_step)],
    ["Grade", formatNumber(node.oracle_score)],
  ]);
  const drawing = parseDrawing(node);
  const isFullyDrawn = drawing && (drawing.code || !STEP_OPERATIONS.includes(node.operation));
  const calls = node.id ? node.calls : [...node.calls, ...listUnattachedCalls(episode)];
  const hasReconstruction = calls.some((call) => episode.calls[call].replies.some((text) => isReconstructed(text, episode)));
  return [
    createElement("h3", node.id ? `Node ${node.id}` : "The problem", createElement("small", state.join(", "))),
    hasReconstruction ? createElement("p.source-warning", RECONSTRUCTED_NOTE) : "",
    createDefinitionList([["Answer", drawing || node.answer === node.thought ? null : collapseLongText(node.answer), "answer"]]),
    isFullyDrawn ? "" : createElement("pre.thought", getCaption(node)),
    drawing ? renderDrawing(drawing) : "",
    createDefinitionList([
      ["Model", episode.hasNamedModels ? node.model : null],
      ["Created by", formatOperation(node) && renderOrigin(node, onSelect)],
      ["Score", node.score == null ? (node.verdicts ? "no parseable value" : null) : `${formatNumber(node.score)} (${basis})`],
      ["Scorer's raw score", formatNumber(node.raw_score)],
      ["Proposer's confidence", formatNumber(node.proposer_confidence)],
      ["Vote weight", formatNumber(node.vote_weight)],
      ["Visit", node.id ? (formatNumber(node.visit) ?? "never") : null],
      ["Cumulative tokens", node.id ? formatNumber(node.spent_tokens) : null],
      ["Rejected steps", node.rejected ? formatNumber(node.rejected) : null],
      ["Truncated completions", node.truncated ? formatNumber(node.truncated) : null],
    ]),
    oracle.children.length ? createElement("div.oracle.oracle-info", createElement("h4", "Oracle: hidden from the search"), oracle) : "",
    ...calls.map((call) => renderCall(episode.calls[call], describeCall(call, node, episode), episode, findCompletionIndex(call, node, episode))),
  ];
}

function renderOrigin({ operation, parents }, onSelect) {
  const links = parents.map((parent) => createButton("button.link", () => onSelect(parent), `node ${parent.id}`));
  return createElement("span", `${operation}, from `, ...links.flatMap((link) => [", ", link]).slice(1));
}

/** List the requests that produced no node, for example because the budget ran out. The root node shows them. */
function listUnattachedCalls({ nodes, calls }) {
  const used = new Set(nodes.flatMap((node) => node.calls));
  return [...calls.keys()].filter((call) => !used.has(call));
}

function describeCall(call, node, episode) {
  const { role, replies, finishes } = episode.calls[call];
  if (node.id && call === node.calls[0]) {
    const isAmbiguous = replies.length > 1 && findCompletionIndex(call, node, episode) < 0;
    return isAmbiguous ? "One of these completions generated this node" : "Generated this node";
  }
  if (finishes.includes("cancelled")) return "Cancelled sample";
  if (!node.calls.includes(call)) return "Other request";
  if (SOLUTION_OPERATIONS.includes(node.operation) && role === node.model && !node.expanded && !node.children.length) return "Continued this node";
  return ["evaluator", "scorer"].includes(role) ? "Evaluated this node" : "Expanded this node";
}

/** Return the index in `call` of the completion that produced `node`, or -1 if there is none or it is unknown. */
function findCompletionIndex(call, node, episode) {
  if (!node.id || call !== node.calls[0]) return -1;
  if (node.completion_index != null) return node.completion_index;
  // Earlier releases stored no index. Only complete solutions map to their completions one-to-one and in order.
  const generated = episode.nodes.filter((other) => SOLUTION_OPERATIONS.includes(other.operation) && other.calls[0] === call);
  return generated.length === episode.calls[call].replies.length ? generated.indexOf(node) : -1;
}

function renderCall({ role, kind, prompt, replies, reasoning, finishes, tokens }, purpose, episode, completionIndex = -1) {
  const blocks = replies.map((text, position) => {
    const name = replies.length > 1 ? `Completion ${position + 1} of ${replies.length}` : "Completion";
    const isSynthetic = isReconstructed(text, episode);
    const finish = FINISH_REASON_LABELS[finishes[position]];
    const reasoningText = reasoning?.[position];
    return createElement(
      "div",
      createElement("h5", name, finish && createElement("span.warning", finish), isSynthetic && createElement("span.warning", "reconstructed")),
      finish === "cancelled"
        ? createElement("p.note", `Metered for ${formatCount(tokens[position], "token")}. Its text is not stored.`)
        : createElement("pre.completion", isSynthetic ? text.slice(RECONSTRUCTED_PREFIX.length) : text),
      reasoningText ? createElement("details", createElement("summary", "Reasoning"), createElement("pre.reasoning", reasoningText)) : null,
    );
  });
  const visible = completionIndex < 0 ? blocks.splice(0, MAX_VISIBLE_COMPLETIONS) : blocks.splice(completionIndex, 1);
  return createElement(
    // The judge grades after the search, and its prompt may contain the reference answer.
    role === "judge" ? "section.call.oracle" : "section.call",
    createElement("h4", purpose, createElement("small", episode.hasNamedModels ? `${kind}, ${role}` : kind)),
    createElement("details", createElement("summary", "Prompt"), createElement("pre.prompt", prompt)),
    ...visible,
    blocks.length > 0 &&
      createElement("details", createElement("summary", `${formatCount(blocks.length, "other completion")} of this request`), ...blocks),
  );
}
