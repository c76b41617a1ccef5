// The style and visibility of a chart's series, and the legend that controls them.

const MAX_LISTED_SERIES = 8; // with more series, the legend lists the values of the swept settings instead
const MAX_SERIES_WITH_ORACLES = 12; // with more series, oracle curves are initially hidden
const COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#332288", "#56B4E9", "#882255", "#999933", "#000000", "#8855EE", "#66BB22", "#888888", "#774411"];
const DASHES = [null, "7 3", "1.5 3", "9 3 1.5 3", "3 2", "14 4", "9 3 1.5 3 1.5 3"];
const SYMBOLS = ["circle", "square", "triangle", "diamond", "cross", "wye", "star"];
const ORACLE_DASH = "5 3";

const getCyclic = (values, position) => values[position % values.length];

class Legend {
  #element;
  #series;
  #settings; // in the order of their channels: color, line style, marker
  #onChange;
  #initiallyVisible;
  #selected = new Set(); // of entries

  constructor(element, series, sweptSettings, onChange) {
    [this.#element, this.#series, this.#onChange] = [element, series, onChange];
    this.#settings = series.length > MAX_LISTED_SERIES && sweptSettings.length > 1 ? [...sweptSettings] : [];
    const isCrowded = series.length > MAX_SERIES_WITH_ORACLES;
    this.#initiallyVisible = series.filter((item) => !(isCrowded && item.oracle));
    this.#render();
  }

  get isBySetting() {
    return this.#settings.length > 0;
  }

  /** Return the series that match a selected entry in every row that has one. */
  get visibleSeries() {
    if (!this.#selected.size) return this.#initiallyVisible;
    const rows = [...Map.groupBy(this.#selected, (entry) => entry.row).values()];
    const candidates = [...this.#selected].every((entry) => entry.isSetting) ? this.#initiallyVisible : this.#series;
    return candidates.filter((item) => rows.every((entries) => entries.some((entry) => entry.series.includes(item))));
  }

  /** List the entries that explain the visible series, for the SVG file. */
  listVisibleEntries() {
    const visible = this.visibleSeries;
    const rows = this.isBySetting && visible.length > MAX_LISTED_SERIES ? this.rows.slice(0, -1) : this.rows.slice(-1);
    const entries = rows.flatMap((row) => row.entries).filter((entry) => entry.series.some((item) => visible.includes(item)));
    return entries.map(({ style, text, row, isSetting }) => ({ style, text: isSetting ? `${row.name}=${text}` : text }));
  }

  /** Set the `style` of each series, and return the legend's rows. The last row has an entry per series. */
  #buildRows() {
    for (const item of this.#series) {
      const { color, symbol, oracle, isCurve } = item;
      item.style = this.isBySetting
        ? { color, symbol, isCurve, width: isCurve ? 0.9 : 1.8, opacity: oracle ? 0.4 : 1 }
        : { color, symbol, isCurve, width: oracle ? 1.3 : 1.8, dash: oracle ? ORACLE_DASH : null };
    }
    const rows = this.#settings.map(({ name, values }, channel) => {
      const groups = [...Map.groupBy(this.#series, (item) => values[item.points.config[0]])];
      if (groups.every(([value]) => !/^[a-z]/i.test(value))) groups.sort(([a], [b]) => a - b || compareNatural(a, b));
      const entries = groups.map(([text, series], position) => {
        const [color, dash, symbol] = [COLORS, DASHES, SYMBOLS].map((styles) => getCyclic(styles, position));
        // A single run has no line, so its marker repeats the line style unless a third setting needs it.
        const style = [{ color }, this.#settings.length > 2 ? { dash } : { dash, symbol }, { symbol }][channel] ?? {};
        for (const item of series) Object.assign(item.style, style);
        return { text, series, isSetting: true, style: channel < 3 && { isCurve: !style.symbol, width: channel === 0 ? 5 : channel === 1 ? 1.8 : 0, ...style } };
      });
      return { name, channel, entries };
    });
    const byKind = Map.groupBy(this.#series, (item) => (item.isCurve ? `${item.points.kind[0]} (${item.oracle ? "oracle" : "derived"})` : "runs"));
    if (this.isBySetting && byKind.size > 1) {
      const toEntry = ([text, series]) => ({ text, series, style: { isCurve: true, width: series[0].style.width, opacity: series[0].style.opacity } });
      rows.push({ name: "Curves", entries: [...byKind].map(toEntry) });
    }
    rows.push({ entries: this.#series.map((item) => ({ text: item.label, series: [item], style: item.style })) });
    for (const row of rows) for (const entry of row.entries) entry.row = row;
    return rows;
  }

  #render() {
    this.#selected.clear();
    this.rows = this.#buildRows();
    const elements = this.rows.map((row) => createElement("div", this.#createRowHeading(row), ...row.entries.map((entry) => this.#createButton(entry))));
    if (this.isBySetting) elements.push(createElement("details", createElement("summary", `All ${this.#series.length} series`), elements.pop()));
    this.#element.replaceChildren(...elements);
    this.#updateButtons();
  }

  #createRowHeading({ name, channel }) {
    if (channel == null) return name && createElement("b", name);
    const select = createElement("select", ...this.#settings.map((setting) => new Option(setting.name)));
    const title = ["Color", "Line style", "Marker"][channel] ?? "Filter";
    select.selectedIndex = channel;
    select.onchange = () => {
      const [settings, other] = [this.#settings, select.selectedIndex];
      [settings[channel], settings[other]] = [settings[other], settings[channel]];
      this.#render();
      this.#element.querySelectorAll("select")[channel].focus();
      this.#onChange();
    };
    return createElement("label", createElement("b", title), select);
  }

  #createButton(entry) {
    entry.button = createButton("button", (event) => this.#select(entry, event.shiftKey), entry.style && createSwatch(entry.style), entry.text);
    return entry.button;
  }

  /** Isolate `entry` within its row, or undo that. If `isAdditive`, keep the row's other selected entries. */
  #select(entry, isAdditive) {
    const wasSelected = this.#selected.delete(entry);
    for (const other of this.#selected) {
      const isReplaced = other.row === entry.row ? !isAdditive : [other.row, entry.row].includes(this.rows.at(-1));
      if (isReplaced) this.#selected.delete(other);
    }
    if (!wasSelected) this.#selected.add(entry);
    this.#updateButtons();
    this.#onChange();
  }

  #updateButtons() {
    const visible = new Set(this.visibleSeries);
    for (const entry of this.rows.flatMap((row) => row.entries)) {
      entry.button.ariaPressed = this.#selected.has(entry);
      entry.button.classList.toggle("inactive", !entry.series.some((item) => visible.has(item)));
    }
  }
}

const swatches = new Map(); // each shape is plotted once, and copied in any color

function createSwatch({ color = "#1d2430", symbol, dash, width, opacity, isCurve }) {
  const shape = JSON.stringify([isCurve || symbol, dash, width, opacity]);
  if (!swatches.has(shape)) {
    const line = Plot.line([[0, 0], [1, 0]], { strokeWidth: width, strokeDasharray: dash, strokeOpacity: opacity, strokeLinecap: "butt" });
    const dot = Plot.dot([[0.5, 0]], { symbol, r: 4, fill: "currentColor" });
    swatches.set(shape, Plot.plot({ width: 32, height: 12, margin: 0, axis: null, marks: isCurve ? [line] : [line, dot] }));
  }
  const copy = swatches.get(shape).cloneNode(true);
  copy.setAttribute("color", color);
  return copy;
}
