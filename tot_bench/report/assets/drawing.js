// Renders a task's drawing of a state: a grid of cells, source code and a table, all as text.

const parseDrawing = (node) => (node?.drawing ? JSON.parse(node.drawing) : undefined);

/** Return the grid's rows as lists of cells. A row may be stored as a string, with one character in each cell. */
const getCells = ({ grid }) => grid.map((row) => [...row]);

function renderBoard(drawing) {
  const marked = new Set(drawing.marked);
  let position = 0;
  const rows = getCells(drawing).map((cells) =>
    createElement("span.row", ...cells.map((text) => createElement(marked.has(position++) ? "mark" : "span", String(text)))),
  );
  return createElement("span.board", ...rows);
}

function renderDrawing({ code, ...drawing }) {
  const rows = drawing.table.map((cells) => {
    const row = createElement("tr", ...cells.map((text) => createElement("td", String(text))));
    if (code) row.dataset.status = cells[0]; // of a test
    return row;
  });
  const board = drawing.grid.length > 0 && renderBoard(drawing);
  return createElement("div.state", board, code && createElement("pre.code", code), createElement(code ? "table.tests" : "table", ...rows));
}

/** Render a node's answer compactly: its board if it has one, otherwise its text. */
function renderAnswer(node, text) {
  const drawing = parseDrawing(node);
  return drawing?.grid.length ? Object.assign(renderBoard(drawing), { title: text }) : collapseLongText(text);
}
