// Creates the node cards of a graph. Sizes are computed, because the layout needs them before the cards are in the DOM.

const CARD = { font: "12px system-ui, sans-serif", line: 15, padding: 10, lines: 5, text: 200, prose: 140, root: 104 };
const CELL = 11; // of a board on a card, as in explorer.css
const SCORE_MARGIN = 1e-6; // as in scorers/scales.py

const measureContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: CARD.font });
const measureWidth = (text) => Math.ceil(measureContext.measureText(text).width) + 1;
const getNodeStatus = (node) => (node.submitted ? "submitted" : node.pruned ? "pruned" : "open");

/** Format a merge, split or rewrite operation. Return null for ordinary steps and samples. */
function formatOperation({ operation, parents }) {
  if (["root", ...STEP_OPERATIONS, ...SOLUTION_OPERATIONS].includes(operation)) return null;
  return parents.length > 1 ? `${operation} of ${parents.length}` : operation;
}

function createNodeCard(node, { withBoard, withModel, isFailureNode }) {
  const drawing = withBoard && parseDrawing(node);
  const picture = drawing?.grid?.length ? createBoardPart(drawing) : null;
  // A step's text identifies what changed on its board. Other nodes need only the board.
  const text = picture && !STEP_OPERATIONS.includes(node.operation) ? null : createTextPart(node, drawing?.code, withModel);
  const parts = [picture, text, node.score == null ? null : createScorePart(node)].filter(Boolean);
  const mark = getOracleMark(node) && createElement(`span.oracle.${getOracleMark(node)}`);
  if (mark) mark.title = `Oracle: ${getOracleMark(node)}`;
  const blame = isFailureNode && createElement("span.oracle.blame", "failed here");
  const card = createElement(`button.node.${getNodeStatus(node)}`, ...parts.map((part) => part.element), mark, blame);
  card.classList.toggle("blamed", isFailureNode);
  card.dataset.node = node.id;
  return {
    card,
    width: parts.reduce((sum, part) => sum + part.width + 6, 14),
    height: Math.max(...parts.map((part) => part.height)) + CARD.padding,
  };
}

function createStubCard(folded) {
  const text = `+ ${formatNumber(folded.length)} ${folded.every((node) => node.pruned) ? "pruned" : "more"}`;
  return { card: createElement("button.stub", text), width: measureWidth(text) + 16, height: 19 };
}

function createTextPart(node, code, withModel) {
  // The programs of one problem share their first lines, so a card shows the last ones.
  const caption = (code ? code.trimEnd().split("\n").slice(-3).map((line) => truncateMiddle(line.trim(), 30)).join("\n") : getCaption(node)).slice(0, 400);
  const widths = caption.split("\n").map(measureWidth);
  const widest = Math.max(...widths);
  const maxWidth = node.id === 0 ? CARD.root : widest > CARD.text ? CARD.prose : widest;
  const wrapped = widths.reduce((sum, width) => sum + (width > maxWidth ? Math.ceil((1.1 * width) / maxWidth) : 1), 0);
  const lines = Math.min(wrapped, CARD.lines);
  const thought = createElement("span.thought", caption);
  thought.style.webkitLineClamp = lines;
  const operation = [formatOperation(node), withModel && node.model].filter(Boolean).join(" · ") || null;
  return {
    element: createElement("span.words", operation && createElement("span.operation", operation), thought),
    width: Math.max(Math.min(widest, maxWidth), operation ? measureWidth(operation) : 0),
    height: (lines + (operation ? 1 : 0)) * CARD.line,
  };
}

function createBoardPart(drawing) {
  const rows = getCells(drawing);
  const longest = Math.max(1, ...rows.flat().map((text) => String(text).length));
  const cell = Math.max(CELL, 6 * longest + 4);
  const element = renderBoard(drawing);
  element.style.setProperty("--cell-width", `${cell}px`);
  return { element, width: cell * Math.max(...rows.map((row) => row.length)), height: CELL * rows.length };
}

/** Create the score badge. Show the raw score if the normalized one saturates at 0 or 1. */
function createScorePart({ score, raw_score }) {
  const isSaturated = raw_score != null && raw_score !== score && Math.min(score, 1 - score) < SCORE_MARGIN;
  const text = isSaturated ? raw_score.toLocaleString("en", { maximumSignificantDigits: 4 }) : score.toFixed(2);
  const element = createElement("span.score", text);
  element.style.setProperty("--score", score);
  return { element, width: Math.max(32, measureWidth(text) + 4), height: CARD.line };
}
