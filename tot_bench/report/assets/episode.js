// The index of all episodes, and the loading of their nodes and calls from chunks in the page or beside it.

const MAX_CACHED_CHUNKS = 4;

const index = await decodeBlock($("index"));
const episodes = toRows(index.episodes);
const episodesByExample = Map.groupBy(episodes, (row) => row.example);
const hasSeveralSeeds = episodes.some((row) => row.seed !== episodes[0].seed);

const STEP_OPERATIONS = ["propose", "sample"];
const SOLUTION_OPERATIONS = ["io", "cot", "stream"];

const showsOracle = () => $("oracle").checked;
const getOutcome = (row) => index.outcomes[row.outcome];
const formatRunName = (row) => index.configs[row.config] + (hasSeveralSeeds ? ` · seed ${row.seed}` : "");
const getCaption = (node) => node.thought.trim() || node.answer || (node.truncated ? "(truncated)" : "(unparseable completion)");

/** Return whether the outcome is a grade, which depends on the reference answer, and not an error or interruption. */
const isGraded = (row) => !["error", "unfinished"].includes(getOutcome(row));

/** Return the identifier for links. Unlike the episode number, it is unchanged when a study grows. */
const getEpisodeId = (row) => `${index.hashes[row.config]}.${row.seed}.${index.examples[row.example]}`;

/** Find an episode by the result of `getEpisodeId`, or by its number. */
function findEpisode(id) {
  if (!id) return undefined;
  if (/^\d+$/.test(id)) return episodes.find((row) => row.episode === +id);
  const config = index.hashes.indexOf(id.split(".")[0]);
  return episodes.find((row) => row.config === config && getEpisodeId(row) === id);
}

/** Find the episode of `config` on the example of `row`, preferring `seed`. */
function findCounterpart(row, config, seed = row.seed) {
  const candidates = episodesByExample.get(row.example).filter((other) => other.config === config && other !== row);
  return candidates.find((other) => other.seed === seed) ?? candidates[0];
}

function formatFailure(row) {
  const cause = index.causes[row.cause];
  return cause && (row.step ? `${cause}, at step ${row.step}` : cause);
}

let textsPromise;

/** Load the complete `questions` and `references` by example, and the `answers` of episodes outside the page. */
const loadTexts = () => (textsPromise ??= decodeBlock($("texts")));

/** Return the packed text of a chunk file, or undefined if it is missing. A local page cannot use `fetch`. */
function readChunkFile(name) {
  const script = Object.assign(createElement("script"), { src: `${index.directory}/${name}.js` });
  return new Promise((resolve) => {
    script.onload = script.onerror = () => {
      script.remove();
      resolve(script.packed);
    };
    document.head.append(script);
  });
}

const chunkCache = new Map(); // by name, oldest first

async function loadChunk(name) {
  if (chunkCache.has(name)) return chunkCache.get(name);
  const textContent = $(`chunk-${name}`)?.textContent ?? (await readChunkFile(name));
  if (!textContent) return undefined;
  const chunk = await decodeBlock({ textContent });
  chunkCache.set(name, chunk);
  if (chunkCache.size > MAX_CACHED_CHUNKS) chunkCache.delete(chunkCache.keys().next().value);
  return chunk;
}

/** Return the rows of `episode` in one table of a chunk. A list column has `offsets` into its `items`. */
function readChunkRows(columns, episode) {
  const readCell = (column, position) =>
    column.offsets ? column.items.slice(column.offsets[position], column.offsets[position + 1]) : (column[position] ?? null);
  const rows = [];
  for (let position = columns.episode.indexOf(episode); columns.episode[position] === episode; position++) {
    const row = {};
    for (const name in columns) row[name] = readCell(columns[name], position);
    rows.push(row);
  }
  return rows;
}

/** Load the episode of `row` and link its nodes into a graph. Return undefined if its chunk file is missing. */
async function loadEpisode(row) {
  const chunk = await loadChunk(index.chunks[row.chunk]);
  if (!chunk) return undefined;
  const [[outcome], nodes, calls] = [chunk.outcomes, chunk.nodes, chunk.calls].map((table) => readChunkRows(table, row.episode));
  const visits = nodes.slice(0, 1); // by visit number, with the root at 0
  for (const node of nodes) {
    Object.assign(node, { id: node.node, children: [], parents: node.parents.map((id) => nodes[id]) });
    for (const parent of node.parents) parent.children.push(node);
    if (node.visit) visits[node.visit] = node;
  }
  // A node that was never visited itself, such as a part of a split problem, is reached with its first descendant.
  for (const node of nodes.toReversed()) {
    const ownVisit = node.id ? (node.visit ?? Infinity) : 0;
    node.reached = node.children.reduce((first, child) => Math.min(first, child.reached), ownVisit);
  }
  const hasNamedModels = nodes.some((node) => node.model && node.model !== "generator");
  const submitted = nodes.findLast((node) => node.submitted);
  return { outcome, nodes, visits, submitted, blamed: nodes[outcome.blamed], calls, hasNamedModels, source: index.sources[row.config] };
}
