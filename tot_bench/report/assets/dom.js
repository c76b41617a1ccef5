// Every string reaches the page through `append` or `textContent`, so none is parsed as HTML.

const $ = (id) => document.getElementById(id);

/** Create an element from a spec such as "p.note.small", skipping null and false children. */
function createElement(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

function createButton(spec, onclick, ...children) {
  return Object.assign(createElement(spec, ...children), { onclick });
}

/** Create a definition list from [name, value, class?] entries, omitting empty values. */
function createDefinitionList(entries) {
  const present = entries.filter(([, value]) => value != null && value !== "");
  const items = present.map(([name, value, className]) => createElement(className ? `div.${className}` : "div", createElement("dt", name), createElement("dd", value)));
  return createElement("dl.properties", ...items);
}

const MAX_INLINE_LENGTH = 60;

/** Wrap long text in a collapsed details element. Return short text unchanged. */
function collapseLongText(text) {
  if (!text || text.length <= MAX_INLINE_LENGTH) return text;
  return createElement("details.long", createElement("summary", `${text.slice(0, MAX_INLINE_LENGTH - 12)}…`), createElement("pre", text));
}

/** Remove the middle of a text longer than `maxLength`, because a result is usually at the end. */
function truncateMiddle(text, maxLength) {
  return text.length <= maxLength ? text : `${text.slice(0, maxLength / 2)}…${text.slice(-maxLength / 2)}`;
}

const formatNumber = (value) => value?.toLocaleString("en", Math.abs(value) < 1 ? { maximumSignificantDigits: 3 } : {});
const formatCount = (n, singular, plural = `${singular}s`) => `${formatNumber(n)} ${n === 1 ? singular : plural}`;
const toPixels = (lengths) => Object.fromEntries(Object.entries(lengths).map(([name, value]) => [name, `${value}px`]));

/** Key events with a modifier are left to the browser, such as Alt+Left for history. */
const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey;

/** Decode a data block of base64-encoded, gzipped JSON. */
function decodeBlock(block) {
  const text = atob(block.textContent);
  const bytes = new Uint8Array(text.length);
  for (let position = 0; position < text.length; position++) bytes[position] = text.charCodeAt(position);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Save text as a file. */
function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Convert `{name: values}` to a list of `{name: value}`. */
function toRows(columns) {
  const entries = Object.entries(columns);
  return entries[0][1].map((_, position) => {
    const row = {};
    for (const [name, values] of entries) row[name] = values[position];
    return row;
  });
}

/** Mark one element of a group as current, and make it the group's only tab stop. */
function markCurrent(group, element) {
  for (const other of group.querySelectorAll("[aria-current], [tabindex='0']")) {
    other.removeAttribute("aria-current");
    other.tabIndex = -1;
  }
  element?.setAttribute("aria-current", "true");
  (element ?? group.querySelector("button"))?.setAttribute("tabindex", "0");
}

/** Center an element that is outside its pane's viewport. `scrollIntoView` would scroll the page too. */
function scrollIntoPane(element, pane) {
  const [box, view] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
  const getOffset = (low, high) =>
    box[low] < view[low] || box[high] > view[high] ? (box[low] + box[high] - view[low] - view[high]) / 2 : 0;
  pane.scrollBy(getOffset("left", "right"), getOffset("top", "bottom"));
}
