// The chart of accuracy against compute for each benchmark, drawn with Observable Plot.

const MAX_BANDS = 5; // with more series, confidence intervals are error bars on the runs only
const CHANCE_COLOR = "#5b6574";
const PRINT_WIDTH = 700;
const SVG_LINE_HEIGHT = 17;
const BUDGET_NAMES = { anytime: "nodes" }; // every other kind of point with a budget counts samples, as k

const formatPercent = (fraction) => (100 * fraction).toFixed(1);
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);

function formatUsage(amount, unit) {
  const digits = amount.toLocaleString("en", amount < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
  return unit.name === "cost_usd" ? `$${digits}` : `${digits} ${unit.label}`;
}

class Chart {
  #findElement;
  #legend;
  #drawnWidth;

  constructor(figure, data) {
    this.#findElement = (name) => figure.querySelector(name);
    Object.assign(this, data);
    this.points = data.series.flatMap((series) => toRows(series.points).map((point) => ({ ...point, series })));
    this.#findElement(".unit").append(...this.units.map((unit) => new Option(unit.label)));
    this.#findElement(".unit").onchange = () => this.#chooseUnit();
    this.#findElement(".scale").onchange = () => this.draw();
    this.#findElement(".save").onclick = () => this.#save();
    this.#legend = new Legend(this.#findElement(".series"), this.series, this.sweptSettings, () => this.draw());
    this.#chooseUnit();
    new ResizeObserver(() => this.#drawnWidth === this.#findElement(".canvas").clientWidth || this.draw()).observe(figure);
  }

  get #unit() {
    return this.units[this.#findElement(".unit").selectedIndex];
  }

  #chooseUnit() {
    this.#findElement(".scale").value = this.#unit.isLog ? "log" : "linear";
    this.draw();
  }

  draw(width = this.#findElement(".canvas").clientWidth) {
    this.#drawnWidth = this.#findElement(".canvas").clientWidth;
    const plot = this.#createPlot(width);
    const hint = createElement("span.hint", "Hover over a point for its settings, and click it for its episodes. Click a legend entry to isolate it, with Shift to add it.");
    const link = createElement("a");
    plot.oninput = () => {
      plot.style.cursor = plot.value ? "pointer" : "";
      if (!plot.value) return;
      Object.assign(link, { href: `#config=${index.hashes[plot.value.config]}`, textContent: `Episodes of ${this.configs[plot.value.config][0]}` });
      hint.append(" ", link);
    };
    // Touch has no hover, so a tap only shows the tooltip and the link. Capture the event, or Plot consumes mouse clicks.
    const followChartLink = (event) => {
      if (event.pointerType !== "mouse" || event.button || !plot.value) return;
      event.stopImmediatePropagation();
      link.click();
    };
    plot.addEventListener("pointerdown", followChartLink, { capture: true });
    this.#findElement(".canvas").replaceChildren(plot);
    this.#findElement("figcaption").replaceChildren(`${this.#getCaption()} `, hint);
  }

  #getCaption() {
    const oracleMarks = this.#legend.isBySetting ? "Hollow or faint" : "Hollow or dashed";
    return [
      "Mean usage per episode. Bars and bands: 95% confidence intervals.",
      this.points.some((point) => point.oracle) && `${oracleMarks}: oracle, selected with the reference answer.`,
      this.#unit.winners?.length && "Ring: the best within a budget.",
      this.note,
      this.#unit.note,
    ].filter(Boolean).join(" ");
  }

  /** List the budgets of the current unit at which `point` is the best. */
  #listWinningBudgets(point) {
    const { name, winners = [] } = this.#unit;
    const isEqual = (a, b) => Math.abs(a - b) <= 1e-9 * Math.abs(b);
    const isMatch = ({ amount, score }) => !point.oracle && isEqual(point[name], amount) && isEqual(point.score, score);
    return winners.filter(isMatch).map((winner) => winner.budget);
  }

  #createPlot(width) {
    const unit = this.#unit;
    const visibleSeries = new Set(this.#legend.visibleSeries);
    const points = this.points.filter((point) => visibleSeries.has(point.series) && point[unit.name] != null);
    const axis = createComputeAxis(points.map((point) => point[unit.name]), this.#findElement(".scale").value, width);
    const x = (point) => Math.max(point[unit.name], axis.zero);
    points.sort((a, b) => x(a) - x(b));
    const scored = points.filter((point) => point.score != null);
    const onLines = scored.filter((point) => point.on_line);
    const runs = points.filter((point) => point.kind === "run");
    const submitted = onLines.filter((point) => !point.oracle);
    const onBranches = scored.filter((point) => point.series.hasBranches && !point.oracle);
    const hasBands = new Set(submitted.map((point) => point.series)).size <= MAX_BANDS;
    const color = (point) => point.series.style.color;
    const symbol = (point) => point.series.style.symbol;
    const [y, y1, y2] = ["score", "score_low", "score_high"].map((name) => (point) => 100 * point[name]);
    const createLines = (linePoints, overrides) =>
      [...Map.groupBy(linePoints, (point) => point.series)].map(([{ style, label }, data]) => {
        const stroke = { stroke: style.color, strokeWidth: style.width, strokeDasharray: style.dash, strokeOpacity: style.opacity };
        return Plot.line(data, { x, y, ...stroke, strokeLinecap: "butt", ariaLabel: () => label, className: "series-line", ...overrides });
      });
    const hovered = { x, y: (point) => (point.score == null ? (y1(point) + y2(point)) / 2 : y(point)), maxRadius: 30 };
    const plot = Plot.plot({
      width,
      height: Math.max(280, Math.min(400, 0.5 * width)),
      marginTop: 28,
      marginBottom: 40,
      marginLeft: 34,
      style: { fontSize: "12px", color: "#1d2430", overflow: "visible" },
      ariaLabel: `Accuracy against ${unit.label}`,
      x: axis.scale,
      y: { domain: getScoreDomain(points, this.chance), label: "Accuracy, %", labelArrow: false, grid: true, ticks: 5, tickSize: 0 },
      color: { type: "identity" },
      symbol: { type: "identity" },
      marks: [
        Plot.axisX({ ...axis.labels, label: capitalize(unit.label), labelAnchor: "center", labelArrow: false }),
        hasBands && Plot.areaY(submitted, { x, y1, y2, z: (point) => point.series.label, fill: color, fillOpacity: 0.1 }),
        Plot.ruleX(runs, { x, y1, y2, stroke: color, strokeOpacity: 0.7 }),
        this.chance != null && Plot.line(axis.scale.domain, { x: (value) => value, y: () => 100 * this.chance, stroke: CHANCE_COLOR, strokeWidth: 1, strokeDasharray: "1 3" }),
        ...createLines(onBranches, { z: "config", strokeWidth: 0.7, strokeOpacity: 0.6 }),
        ...createLines(onLines),
        Plot.dot(scored.filter((point) => this.#listWinningBudgets(point).length), { x, y, r: 8.5, strokeWidth: 1, className: "winner" }),
        Plot.dot(scored.filter((point) => point.kind === "oracle"), { x, y, symbol, r: 4, stroke: color, fill: "white" }),
        Plot.dot(runs.filter((point) => point.score != null), { x, y, symbol, r: 4.5, fill: color, className: "run", ariaLabel: (point) => this.configs[point.config][0] }),
        Plot.dot(points, Plot.pointer({ ...hovered, r: 7, stroke: color })),
        Plot.tip(points, Plot.pointer({ ...hovered, title: (point) => this.#describe(point), lineWidth: 24, fontSize: 11 })),
      ].filter(Boolean),
    });
    const [scaleX, scaleY] = [plot.scale("x"), plot.scale("y")];
    if (this.chance != null) {
      const label = createSvgText("chance", scaleX.range[0] + 4, scaleY.apply(100 * this.chance) - 4, "start");
      setAttributes(plot.insertBefore(label, plot.firstChild), { fill: CHANCE_COLOR });
    }
    const markers = runs.filter((point) => point.score != null);
    addPointLabels(plot, markers.map((point) => ({ x: scaleX.apply(x(point)), y: scaleY.apply(y(point)), text: this.pointLabels[point.config], color: color(point) })));
    return plot;
  }

  #describe(point) {
    const [name, ...settings] = this.configs[point.config];
    const budget = point.budget == null ? "" : `, ${BUDGET_NAMES[point.kind] ?? "k"} = ${formatNumber(point.budget)}`;
    const interval = `[${formatPercent(point.score_low)}, ${formatPercent(point.score_high)}]`;
    const values = this.units.filter((unit) => point[unit.name] != null).map((unit) => formatUsage(point[unit.name], unit));
    const isDerived = !point.oracle && point.kind !== "run";
    const budgets = this.#listWinningBudgets(point).map((amount) => formatUsage(amount, this.#unit));
    return [
      point.kind === "run" ? name : `${name}: ${point.kind}${budget}${isDerived ? " (derived, not run)" : ""}`,
      ...(budgets.length ? [`Best within ${budgets.join("; ")}`] : []),
      `Accuracy ${point.score == null ? "unknown" : `${formatPercent(point.score)}%`} ${interval}, ${formatCount(point.examples, "example")}`,
      values.join(", "),
      ...settings,
    ].join("\n");
  }

  /** Download the current chart as SVG, with its title, legend and caption. */
  #save() {
    const plot = this.#createPlot(PRINT_WIDTH);
    const top = plot.height.baseVal.value + 10;
    const entries = this.#legend.listVisibleEntries();
    const title = this.#findElement(".canvas").closest("section").querySelector("h2").textContent;
    plot.append(createSvgText(title, PRINT_WIDTH - 20, 12, "end"));
    entries.forEach(({ style, text }, row) => {
      const y = top + SVG_LINE_HEIGHT * row;
      if (style) setAttributes(plot.appendChild(createSwatch(style)), { x: 34, y });
      plot.append(createSvgText(text, 72, y + 10, "start"));
    });
    const captionLines = this.#getCaption().match(/\S.{0,94}(?= |$)/g);
    plot.append(...captionLines.map((text, row) => createSvgText(text, 34, top + SVG_LINE_HEIGHT * (entries.length + row + 1), "start")));
    const height = top + SVG_LINE_HEIGHT * (entries.length + captionLines.length + 1);
    setAttributes(plot, { height, viewBox: `0 0 ${PRINT_WIDTH} ${height}` });
    download(`accuracy_${this.#unit.label.replaceAll(" ", "_")}.svg`, new XMLSerializer().serializeToString(plot), "image/svg+xml");
  }
}

/** Return the x scale and ticks. `zero` is the position of zero usage, which is positive on a logarithmic axis. */
function createComputeAxis(values, type, width) {
  const positive = values.filter((value) => value > 0);
  const [min, max] = positive.length ? [Math.min, Math.max].map((reducer) => positive.reduce((a, b) => reducer(a, b))) : [1, 1];
  const formatTick = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }).replace("K", "k");
  if (type === "linear") return { zero: 0, scale: { domain: [0, 1.08 * max] }, labels: { ticks: width / 90, text: formatTick } };
  const zero = positive.length < values.length ? min / 4 : 0;
  const [low, high] = [(zero || min) / 1.5, 1.5 * max];
  const decades = Math.log10(high / low);
  const steps = decades * 150 < width ? [1, 2, 5] : decades * 90 < width ? [1, 3] : [1];
  const ticks = zero ? [zero] : [];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power++) {
    ticks.push(...steps.map((step) => Number(`${step}e${power}`)).filter((tick) => tick >= Math.max(low, 2 * zero) && tick <= high));
  }
  return { zero, scale: { type, domain: [low, high] }, labels: { ticks, text: (tick) => (tick === zero ? "0" : formatTick(tick)) } };
}

function getScoreDomain(points, chance) {
  const isAllHigh = points.length > 2 && points.every((point) => point.score_low >= 0.5) && !(chance != null && chance < 0.5);
  return [isAllHigh ? 50 : 0, 100];
}

/** Draw the `text` of each marker beside it, omitting a label that would overlap a marker, or overlap or repeat an earlier label. */
function addPointLabels(plot, markers) {
  const boxes = markers.map(({ x, y }) => ({ x, y, width: 9, height: 9 }));
  const overlaps = (a, b) => 2 * Math.abs(a.x - b.x) < a.width + b.width && 2 * Math.abs(a.y - b.y) < a.height + b.height;
  for (const { x, y, text, color } of markers.filter((marker) => marker.text)) {
    if (boxes.some((box) => box.text === text && box.color === color && Math.hypot(box.markerX - x, box.markerY - y) < 20)) continue;
    const width = 0.88 * measureWidth(text);
    const candidates = [[1, -1], [-1, -1], [1, 1], [-1, 1], [1, 0], [-1, 0]].map(([dx, dy]) => ({ x: x + dx * (width / 2 + 6), y: y + 10 * dy, width, height: 11 }));
    const isInside = (box) => box.x > 34 + width / 2 && box.x < plot.width.baseVal.value - width / 2 && box.y < plot.scale("y").range[0];
    const box = candidates.find((candidate) => isInside(candidate) && !boxes.some((other) => overlaps(candidate, other)));
    if (!box) continue;
    boxes.push({ ...box, text, color, markerX: x, markerY: y });
    const label = createSvgText(text, box.x, box.y + 3.5, "middle");
    setAttributes(label, { class: "point-label", fill: color, "font-size": 10.5, stroke: "white", "stroke-width": 2, "paint-order": "stroke" });
    plot.insertBefore(label, plot.querySelector(":scope > [aria-label=tip]"));
  }
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function createSvgText(text, x, y, anchor) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", "text");
  setAttributes(element, { x, y, "text-anchor": anchor });
  element.textContent = text;
  return element;
}

const chartData = await decodeBlock($("charts"));
const charts = [...document.querySelectorAll(".chart")].map((figure, position) => new Chart(figure, chartData[position]));
addEventListener("beforeprint", () => charts.forEach((chart) => chart.draw(PRINT_WIDTH)));
addEventListener("afterprint", () => charts.forEach((chart) => chart.draw()));
