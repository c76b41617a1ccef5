// Shows the votes for each answer, with their weights if the strategy recorded any.

const MIN_VOTE_SAMPLES = 3;
const MAX_VOTE_ANSWER_LENGTH = 2000;

const getVote = (node) => node.answer_group ?? node.answer;
const hasVoteWeight = (node) => node.vote_weight != null;

/** Return the nodes to count, or none if all answers are distinct long texts, as in a writing task. */
function listVoteSamples({ nodes, submitted }) {
  if (nodes.some(hasVoteWeight)) return nodes.filter(hasVoteWeight);
  const isLastGeneration = (node) => node.operation === submitted.operation && node.depth === submitted.depth;
  const samples = nodes.filter(formatOperation(submitted) ? isLastGeneration : (node) => SOLUTION_OPERATIONS.includes(node.operation));
  const answers = samples.map(getVote).filter(Boolean);
  const isCountable = new Set(answers).size < answers.length || answers.every((text) => text.length <= MAX_INLINE_LENGTH);
  return samples.length >= MIN_VOTE_SAMPLES && isCountable ? samples : [];
}

/** Render a row per answer, in descending order of weight. Each click selects the next sample with that answer. */
function renderVotes(samples, selected, onSelect) {
  const isWeighted = samples.some(hasVoteWeight);
  const sumWeights = (nodes) => nodes.reduce((sum, node) => sum + (node.vote_weight ?? 1), 0);
  const totalWeight = sumWeights(samples) || 1;
  const groups = [...Map.groupBy(samples, getVote).values()].sort((a, b) => sumWeights(b) - sumWeights(a) || b.length - a.length);
  const rows = groups.map((group) => {
    const bar = createElement("span.bar");
    bar.style.setProperty("--fraction", sumWeights(group) / totalWeight);
    const row = createButton(
      group.some((node) => node.submitted) ? "button.submitted" : "button",
      () => onSelect(group[(group.indexOf(selected) + 1) % group.length]),
      createElement("span.mark", group[0].oracle_solved === true && createElement("span.oracle.correct")),
      createElement("span.answer", truncateMiddle(group[0].answer ?? "(no answer)", MAX_VOTE_ANSWER_LENGTH)),
      bar,
      createElement("span.weight", isWeighted && formatNumber(sumWeights(group))),
      createElement("span.votes", formatNumber(group.length)),
    );
    if (group.includes(selected)) row.ariaCurrent = "true";
    return row;
  });
  const columns = createElement("small", isWeighted ? "total weight, count" : "votes");
  return [createElement("h4", `Answers of ${formatCount(samples.length, samples.some((node) => STEP_OPERATIONS.includes(node.operation)) ? "final node" : "sample")}`, columns), ...rows];
}
