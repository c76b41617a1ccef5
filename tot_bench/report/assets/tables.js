// Tables: sorting by a column, cues for hidden rows and columns, downloading, and expanding for print.

const compareNatural = new Intl.Collator("en", { numeric: true }).compare;

function sortTable(heading) {
  const table = heading.closest("table");
  const numeric = heading.classList.contains("number");
  const first = numeric ? "descending" : "ascending";
  const order = heading.ariaSort === first ? (numeric ? "ascending" : "descending") : first;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.ariaSort = order;

  const key = (row) => {
    const cell = row.cells[heading.cellIndex];
    return numeric ? Number.parseFloat(cell.dataset.value) : cell.textContent;
  };
  const isBlank = (value) => value === "" || Number.isNaN(value);
  const compare = numeric ? (a, b) => a - b : compareNatural;
  const sign = order === "ascending" ? 1 : -1;
  const keyed = [...table.tBodies[0].rows].map((row) => [key(row), row]);
  keyed.sort(([a], [b]) => (isBlank(a) || isBlank(b) ? isBlank(a) - isBlank(b) : sign * compare(a, b)));
  table.tBodies[0].append(...keyed.map(([, row]) => row));
}

for (const control of document.querySelectorAll("th button")) control.onclick = () => sortTable(control.parentElement);

/** Download the table above `control` in its current row order. Rows that the page omits come last. */
async function downloadTable(control) {
  const { file, key } = control.dataset;
  const { prefix, rows, suffix } = (await decodeBlock($("files")))[key][file.split(".").at(-1)];
  const displayed = [...control.closest(".table-part").querySelectorAll("tbody tr")].map((row) => rows[row.dataset.row]);
  download(file, [...prefix, ...displayed, ...rows.slice(displayed.length), ...suffix].join("\n"), "text/plain");
}

for (const control of document.querySelectorAll("[data-file]")) control.onclick = () => downloadTable(control);

/** Say below a table's scrolling `pane` which columns and how many rows are out of view. */
function updateOverflowCue(pane) {
  const view = pane.getBoundingClientRect();
  const { tHead, tBodies } = pane.firstElementChild;
  const headings = [...tHead.rows[0].cells];
  const pinnedRight = headings.find((heading) => getComputedStyle(heading).right === "0px");
  const right = pinnedRight?.getBoundingClientRect().left ?? view.right;
  const columns = headings.filter((heading) => heading !== pinnedRight && heading.getBoundingClientRect().right > right + 2);
  const rowCount = [...tBodies[0].rows].filter((row) => row.getBoundingClientRect().bottom > view.bottom + 2).length;
  pane.nextElementSibling.textContent = [
    rowCount && `↓ ${formatCount(rowCount, "more row")}`,
    columns.length && `→ ${formatCount(columns.length, "more column")}: ${columns.map((heading) => heading.textContent).join("; ")}`,
  ].filter(Boolean).join("  ");
  pane.classList.toggle("overflowing", pane.scrollWidth > pane.clientWidth || pane.scrollHeight > pane.clientHeight);
}

const paneObserver = new ResizeObserver((entries) => entries.forEach(({ target }) => updateOverflowCue(target)));
for (const pane of document.querySelectorAll(".table-part .scrolls")) {
  pane.onscroll = () => updateOverflowCue(pane);
  paneObserver.observe(pane);
}

let expandedForPrint = [];
addEventListener("beforeprint", () => {
  expandedForPrint = [...document.querySelectorAll("details.table:not([open])")];
  for (const details of expandedForPrint) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of expandedForPrint) details.open = false;
});
