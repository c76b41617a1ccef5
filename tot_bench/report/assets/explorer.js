// Synchronizes the open episodes with the URL fragment: #episode=ID&node=3&versus=ID, or filters such as #config=HASH&step=3.

const views = [new EpisodeView($("main-view")), new EpisodeView($("other-view"))];
const list = new EpisodeList((row, replacesHistory) => navigateTo(row, findComparisonEpisode(row), replacesHistory));

/** Find the episode to open beside `row`: of the configuration in the disagreement filter, or of the open comparison. */
function findComparisonEpisode(row) {
  return list.findDisagreement(row) ?? (views[1].row && findCounterpart(row, views[1].row.config, views[1].row.seed));
}

function buildLink(row, versus, [node, versusNode] = []) {
  const parameters = { episode: getEpisodeId(row), node, versus: versus && getEpisodeId(versus), versus_node: versus && versusNode };
  return `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null))}`;
}

/** Return the link to the open episodes and their selected nodes. */
function getCurrentLink() {
  return views[0].row ? buildLink(views[0].row, views[1].row, views.map((view) => view.selectedNodeId)) : location.hash;
}

/** Open `row` and update the URL. `replacesHistory` avoids a history entry per arrow key press. */
function navigateTo(row, versus, replacesHistory) {
  const isOpen = row === views[0].row && versus === views[1].row;
  const nodes = [row === views[0].row ? views[0].selectedNodeId : undefined];
  history[replacesHistory || isOpen ? "replaceState" : "pushState"](null, "", buildLink(row, versus, nodes));
  return openEpisodes(row, versus, nodes);
}

function arrangeViews(row, versus) {
  $("views").classList.toggle("paired", Boolean(versus));
  views[1].element.hidden = !versus;
  views[1].row = undefined;
  list.mark([row, versus]);
  updateComparisonMenu(row, versus);
}

function openEpisodes(row, versus, [node, versusNode] = []) {
  arrangeViews(row, versus);
  return Promise.all([views[0].open(row, node, FILTERS.step.value), versus && views[1].open(versus, versusNode)]);
}

function showMessage(title, text) {
  arrangeViews();
  views[0].showMessage(title, text);
}

function updateComparisonMenu(row, versus) {
  const candidates = row ? episodesByExample.get(row.example).filter((other) => other !== row) : [];
  const options = candidates.map((other) => new Option(formatRunName(other) + (showsOracle() ? ` (${getOutcome(other)})` : ""), other.episode));
  $("versus").replaceChildren(new Option(versus ? "Close the comparison" : "Compare with…", ""), ...options);
  $("versus").value = versus?.episode ?? "";
  $("versus").disabled = !candidates.length;
}

const parseLink = (hash) => Object.fromEntries(new URLSearchParams(hash.slice(1)));

async function followLink() {
  const link = parseLink(location.hash);
  if (link.episode || Object.keys(FILTERS).some((name) => link[name])) {
    $("frame").scrollIntoView();
    return openLink(link);
  }
  // A section link names no episode, so its history entry stores the one that was open.
  if (history.state?.link) return openLink(parseLink(history.state.link));
  if (!views[0].row) await openEpisodes(findEpisode(`${index.first}`));
  history.replaceState({ link: getCurrentLink() }, "");
}

async function openLink(link) {
  if (link.outcome || link.step || link.disagrees) setOracle(true);
  if (!link.episode) await list.setFilters(link);
  const missing = [link.episode, link.versus].find((id) => id && !findEpisode(id));
  if (missing) return showMessage(`There is no episode ${missing} in this report.`, "Choose one from the list.");
  const row = findEpisode(link.episode) ?? list.rows[0];
  if (!row) return showMessage("No episode matches this link.", "Change the filters, and choose one from the list.");
  if (!list.rows.includes(row)) await list.setFilters({});
  return openEpisodes(row, link.episode ? findEpisode(link.versus) : list.findDisagreement(row), [link.node, link.versus_node]);
}

function setOracle(isShown) {
  $("oracle").checked = isShown;
  $("explorer").classList.toggle("oracle-hidden", !isShown);
}

$("oracle").onchange = () => {
  setOracle(showsOracle());
  list.setFilters({ config: FILTERS.config.value, search: FILTERS.search.value });
  if (views[0].row) openEpisodes(views[0].row, views[1].row); // the visible nodes depend on the oracle setting
};

$("versus").onchange = () => navigateTo(views[0].row, findEpisode($("versus").value));

$("copy-link").onclick = async () => {
  const link = new URL(getCurrentLink(), location.href).href;
  try {
    await navigator.clipboard.writeText(link);
  } catch {
    return prompt("Copy this link:", link); // a page served over plain HTTP has no clipboard
  }
  $("copy-link").textContent = "Copied";
  setTimeout(() => ($("copy-link").textContent = "Copy link"), 1500);
};

// Browsers limit the rate of history updates, so the selected node is recorded only at the end of each gesture.
for (const type of ["click", "keyup"]) {
  $("views").addEventListener(type, (event) => hasModifier(event) || history.replaceState(null, "", getCurrentLink()));
}

// A link to the current URL fires no hashchange event, but the user may have scrolled or filtered since.
addEventListener("click", (event) => event.target.closest("a[href^='#']")?.hash === location.hash && followLink());
addEventListener("hashchange", followLink);
setOracle(showsOracle());
await list.draw();
await followLink();
