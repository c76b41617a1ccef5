// One open episode: its heading, the slider, the graph and the panel of the selected node.

const LONG_TEXT_LENGTH = 1200; // an episode with a longer completion opens with a wide panel

class EpisodeView {
  #graph;
  #episode;
  #voteSamples;
  #slider;

  constructor(element) {
    this.element = element;
    element.append($("view").content.cloneNode(true));
    this.#graph = new Graph(this.#findElement, this.#select);
    this.#slider = this.#findElement("slider");
    this.#slider.oninput = () => this.#goToStep();
    this.#findElement("back").onclick = () => this.#stepBy(-1);
    this.#findElement("forward").onclick = () => this.#stepBy(1);
    attachSplitter(this.#findElement("splitter"), element);
  }

  #findElement = (name) => this.element.querySelector(`.${name}`);

  get selectedNodeId() {
    return this.#episode?.nodes.length ? this.#graph.selected.id : undefined;
  }

  /** Open `row`, one of `episodes`, at the node `nodeId` or else at a sample that failed at `failedStep`. */
  async open(row, nodeId, failedStep) {
    this.row = row;
    this.#episode = undefined;
    const episode = await loadEpisode(row);
    const texts = episode?.nodes.length ? undefined : await loadTexts();
    if (this.row !== row) return; // another episode was opened during the await
    this.#episode = episode;
    const outcome = episode?.outcome ?? { answer: texts.answers[episodes.indexOf(row)], reference: texts.references[row.example], score: row.score };
    this.#findElement("heading").replaceChildren(...this.#renderHeading(row, outcome, episode));
    const question = texts && createElement("pre.question", texts.questions[row.example]);
    if (!episode) {
      const text = `The tree and completions are in the directory ${index.directory}, which is missing or is from another report. Put it beside this page, or embed this episode with:`;
      this.#showNotice(question, createElement("p", text), createElement("pre.command", `${index.command} --episode ${row.episode}`));
    } else if (!episode.nodes.length) {
      const reason = outcome.error ? createElement("pre", outcome.error) : "";
      const calls = episode.calls.map((call) => renderCall(call, "Request", episode));
      this.#showNotice(question, createElement("p", "This episode did not finish, so it has no tree."), reason, ...calls);
    } else {
      this.#showTree(episode, episode.nodes[Number.parseInt(nodeId)] ?? findFailedSample(episode, row, failedStep));
    }
    this.element.dataset.showing = row.episode;
  }

  showMessage(title, text) {
    this.row = this.#episode = undefined;
    this.#findElement("heading").replaceChildren(createElement("h3", title));
    this.#showNotice(createElement("p", text));
    this.element.dataset.showing = "none";
  }

  #showNotice(...parts) {
    this.element.classList.add("empty");
    this.#findElement("notice").replaceChildren(...parts);
  }

  #showTree(episode, selected) {
    this.element.classList.remove("empty");
    const isLong = (text) => text?.length > LONG_TEXT_LENGTH;
    this.element.classList.toggle("long-text", episode.calls.some((call) => call.replies.some(isLong) || call.reasoning?.some(isLong)));
    this.#voteSamples = listVoteSamples(episode);
    this.element.style.setProperty("--row-count", new Set(this.#voteSamples.map(getVote)).size); // fixed, so that the slider does not move the graph
    this.#slider.max = episode.visits.length;
    const first = selected ?? ((showsOracle() && episode.blamed) || episode.submitted);
    this.#slider.value = first === episode.submitted ? this.#slider.max : this.#getSliderPosition(first);
    this.#describe(first); // before the graph, which fits itself into the remaining space
    this.#graph.show(episode, first);
  }

  #renderHeading(row, outcome, episode) {
    const { answer, reference, score, nodes_visited, completions, tokens, sequential_tokens, cost_usd, stop_reason } = outcome;
    const cancelledCount = episode?.calls.flatMap((call) => call.finishes).filter((finish) => finish === "cancelled").length;
    const source = index.sources[row.config];
    const failure = formatFailure(row);
    const blamed = episode?.blamed;
    const link = blamed && createButton("button.link", () => this.#select(blamed), `node ${blamed.id}`);
    return [
      createElement(
        "h3",
        createElement("span", index.examples[row.example]),
        createElement(`span.badge.${getOutcome(row)}${isGraded(row) ? ".oracle" : ""}`, getOutcome(row)),
        row.ungraded === 1 && getOutcome(row) !== "ungraded" && createElement("span.badge.ungraded.oracle", "ungraded"),
        source !== "live" && createElement("span.badge.source", source),
        createElement("small", `${formatRunName(row)} · episode ${row.episode}`),
      ),
      createDefinitionList([
        ["Submitted", isGraded(row) ? (answer ? renderAnswer(episode?.submitted, answer) : "nothing") : null],
        ["Reference (oracle)", collapseLongText(reference), "oracle"],
        ["Grade", formatNumber(score), "oracle"],
        ["Failure cause (oracle)", link ? createElement("span", `${failure}: `, link) : failure, "oracle"],
        ["Tokens", formatNumber(tokens)],
        ["Sequential tokens", formatNumber(sequential_tokens)],
        ["Completions", formatNumber(completions)],
        ["Cancelled", cancelledCount ? formatNumber(cancelledCount) : null],
        ["Nodes visited", formatNumber(nodes_visited)],
        ["Cost", cost_usd == null ? null : `$${formatNumber(cost_usd)}`],
        ["Stopped", stop_reason],
      ]),
    ];
  }

  // Slider positions are the root, each visit, and then the result. The slider and the panel stay synchronized.

  #getSliderPosition(node) {
    return node.id ? (node.visit ?? this.#slider.max) : 0;
  }

  #select = (node) => {
    this.#slider.value = this.#getSliderPosition(node);
    this.#describe(node);
    this.#graph.select(node);
    this.#graph.rewind(Infinity);
  };

  #stepBy(offset) {
    this.#slider.value = this.#slider.valueAsNumber + offset; // the slider keeps this within its ends
    this.#goToStep();
  }

  #goToStep() {
    const step = this.#slider.valueAsNumber;
    const visited = this.#episode.visits[step];
    const node = visited ?? this.#episode.submitted;
    const until = visited ? step : Infinity;
    this.#describe(node, until);
    this.#graph.select(node);
    this.#graph.rewind(until);
  }

  /** Update everything but the graph for `node`. Vote counts include the samples reached by visit `until`. */
  #describe(node, until = Infinity) {
    this.#describeStep();
    const counted = this.#voteSamples.filter(({ reached }) => reached <= until);
    this.#findElement("vote-counts").replaceChildren(...(this.#voteSamples.length ? renderVotes(counted, node, this.#selectFromVotes) : []));
    this.#findElement("detail").replaceChildren(...renderNodeDetail(node, this.#episode, this.#select));
    this.#findElement("detail").scrollTop = 0;
  }

  #selectFromVotes = (node) => {
    this.#select(node);
    this.#findElement("vote-counts").querySelector("[aria-current]").focus({ preventScroll: true });
  };

  #describeStep() {
    const { visits, nodes, submitted } = this.#episode;
    const step = this.#slider.valueAsNumber;
    const total = visits.length - 1;
    const isResult = step > total;
    const text = isResult ? `Result, after ${formatCount(total, "visit")}` : step ? `Visit ${formatNumber(step)} of ${formatNumber(total)}` : "Start";
    this.#findElement("step-text").textContent = this.#slider.ariaValueText = text;
    this.#findElement("back").ariaDisabled = step === 0;
    this.#findElement("forward").ariaDisabled = isResult;
    const bestNode = isResult ? submitted : step ? nodes[visits[step].leader] : undefined;
    const best = bestNode?.id ? renderAnswer(bestNode, bestNode.answer ?? getCaption(bestNode)) : "nothing yet";
    this.#findElement("best").replaceChildren(createElement("span.label", "Best so far:"), best);
  }
}

function findFailedSample({ nodes }, row, step) {
  if (!index.sampleSteps[row.episode]?.[step]) return undefined;
  return nodes.find((node) => SOLUTION_OPERATIONS.includes(node.operation) && !node.oracle_solved && (node.dead_step ?? 0) === +step);
}

/** Let the pointer or the arrow keys on `splitter` set the width of the detail panel of `view`. */
function attachSplitter(splitter, view) {
  const moveTo = (x) => {
    const { right, width } = view.getBoundingClientRect();
    splitter.ariaValueNow = Math.round(Math.min(85, Math.max(20, (100 * (right - x)) / width)));
    view.style.setProperty("--detail-width", `${splitter.ariaValueNow}%`);
  };
  splitter.onpointerdown = (event) => splitter.setPointerCapture(event.pointerId);
  splitter.onpointermove = (event) => splitter.hasPointerCapture(event.pointerId) && moveTo(event.clientX);
  splitter.onkeydown = (event) => {
    const offset = { ArrowLeft: -50, ArrowRight: 50 }[event.key];
    if (offset && !hasModifier(event)) moveTo(splitter.getBoundingClientRect().left + offset);
  };
}
