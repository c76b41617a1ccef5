// The list of episodes and its filters.

const PAGE_SIZE = 200;
const FILTERS = { config: $("config"), outcome: $("outcome"), step: $("failed-step"), disagrees: $("disagrees"), search: $("search") };

/** Keep only letters and digits, separated by single spaces, so that "3,9,9,13" finds "3 9 9 13". */
const normalizeText = (text) => text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ").trim();

class EpisodeList {
  #onSelect;
  #current = [];
  #searchTexts; // one per example, loaded by the first search
  #ordered = episodes.toSorted((a, b) => a.example - b.example);

  /** `onSelect(row, replacesHistory)` is called on a click or an arrow key press. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
    $("filters").oninput = () => this.draw();
    $("episodes").onkeydown = (event) => this.#handleArrowKey(event);
  }

  setFilters(values) {
    for (const [name, control] of Object.entries(FILTERS)) {
      control.value = values[name] ?? "";
      if (control.selectedIndex === -1) control.value = ""; // a link named something that the menu lacks
    }
    return this.draw();
  }

  /** Find the episode of the disagreement filter's configuration on the example of `row`, if its grade differs. */
  findDisagreement(row, config = getConfigIndex(FILTERS.disagrees)) {
    const other = config >= 0 && config !== row.config ? findCounterpart(row, config) : undefined;
    return other?.score != null && row.score != null && other.score !== row.score ? other : undefined;
  }

  async draw(limit = PAGE_SIZE) {
    if (FILTERS.search.value && !this.#searchTexts) {
      const { questions } = await loadTexts();
      this.#searchTexts ??= index.examples.map((id, position) => normalizeText(questions[position].includes(id) ? questions[position] : `${id} ${questions[position]}`));
    }
    this.rows = this.#filterRows();
    const showMore = () => {
      this.draw(limit + PAGE_SIZE);
      getListItem(this.rows[limit]).focus();
    };
    const more = this.rows.length > limit && createButton("button.more", showMore, `${formatNumber(this.rows.length - limit)} more…`);
    $("episodes").replaceChildren(...this.rows.slice(0, limit).map((row) => this.#createItem(row)), more || "");
    $("matches").textContent = formatCount(this.rows.length, "episode");
    this.mark(this.#current);
  }

  /** Mark the open episodes: one, or two in a comparison. */
  mark(rows) {
    this.#current = rows;
    const [first, second] = rows.map(getListItem);
    markCurrent($("episodes"), first);
    second?.setAttribute("aria-current", "true");
    if (first) scrollIntoPane(first, $("episodes"));
  }

  #filterRows() {
    const [config, otherConfig] = [FILTERS.config, FILTERS.disagrees].map(getConfigIndex);
    const [outcome, step] = [FILTERS.outcome.value, FILTERS.step.value];
    const rows = this.#ordered.filter(
      (row) =>
        (config < 0 || row.config === config) &&
        (otherConfig < 0 || this.findDisagreement(row, otherConfig)) &&
        (!outcome || hasOutcome(row, outcome)) &&
        (!step || hasFailureAtStep(row, step)),
    );
    if (step) rows.sort((a, b) => (getOutcome(a) === "solved") - (getOutcome(b) === "solved"));
    return this.#filterByQuery(rows, FILTERS.search.value.trim());
  }

  /** Return the episode numbered `query`, then those whose example id and question contain all its words. */
  #filterByQuery(rows, query) {
    if (!query) return rows;
    const number = /^#?\d+$/.test(query) ? +query.replace("#", "") : undefined;
    const numbered = rows.filter((row) => row.episode === number);
    if (number != null && query.startsWith("#")) return numbered;
    const isMatch = this.#searchTexts.map(createWordMatcher(query));
    return [...new Set([...numbered, ...rows.filter((row) => isMatch[row.example])])];
  }

  #createItem(row) {
    const [id, question] = [index.examples[row.example], index.previews[row.example]];
    const failedSampleCount = index.sampleSteps[row.episode]?.[FILTERS.step.value];
    const isNamedByQuestion = id.includes(" ") && question.includes(id); // as a puzzle is, by its numbers
    const item = createButton(
      `button.episode.${getOutcome(row)}`,
      () => this.#onSelect(row, false),
      createElement(isGraded(row) ? "span.status-icon.oracle" : "span.status-icon"),
      createElement("b", id),
      createElement("small", `#${row.episode}`),
      isNamedByQuestion ? null : createElement("span.question", question),
      createElement("span", formatRunName(row)),
      formatFailure(row) && createElement("span.oracle.failure", formatFailure(row)),
      failedSampleCount && createElement("span.oracle.failed-samples", `${formatCount(failedSampleCount, "sample")} in this filter`),
    );
    item.firstChild.title = item.firstChild.ariaLabel = getOutcome(row);
    return Object.assign(item, { id: `item-${row.episode}`, tabIndex: -1, row });
  }

  #handleArrowKey(event) {
    const siblingProperty = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[event.key];
    if (!siblingProperty || hasModifier(event)) return;
    event.preventDefault();
    const item = event.target[siblingProperty];
    item?.focus();
    if (item?.row) this.#onSelect(item.row, true);
  }
}

const getListItem = (row) => $(`item-${row?.episode}`);

const getConfigIndex = (select) => index.hashes.indexOf(select.value);

/** Create a predicate for a normalized text: it contains each word of `query`, at least as often as `query` does. */
function createWordMatcher(query) {
  const patterns = [...Map.groupBy(normalizeText(query).split(" "), String)].map(([word, occurrences]) => ({
    pattern: new RegExp(/^\d+$/.test(word) ? `(?<!\\d)${word}(?!\\d)` : word, "g"), // "3" must not match "13"
    count: occurrences.length,
  }));
  return (text) => patterns.every(({ pattern, count }) => text.match(pattern)?.length >= count);
}

/** Match the table of failures by step, which counts the samples of a sampling strategy and the episodes of a search. */
function hasFailureAtStep(row, step) {
  const sampleSteps = index.sampleSteps[row.episode];
  return sampleSteps ? step in sampleSteps : row.cause >= 0 && row.step === +step;
}

function hasOutcome(row, expected) {
  return expected === "ungraded" ? row.ungraded === 1 : [getOutcome(row), index.causes[row.cause]].includes(expected);
}
