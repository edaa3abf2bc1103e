// The live view of the server: its requests and its cache.

import { bar, element, find, tokenSegment } from "./dom.js";

/** Requests past this many are counted, not listed. */
const LISTED_REQUESTS = 12;
const UNLOADED = "No model is in memory. The next message loads one.";

/** @param {import("./api.js").OpenRequest} request */
export function progressBar(request) {
  const segments = [tokenSegment("cached", request.cached_tokens), tokenSegment("computed", request.computed_tokens)];
  const left = request.prompt_tokens - request.cached_tokens - request.computed_tokens;
  segments.push(left > 0 ? tokenSegment("rest", left, "to go") : tokenSegment("generated", request.generated_tokens));
  return bar(segments, `${request.state}, ${Math.round(request.seconds)} s`);
}

/** @param {import("./api.js").Status} status */
export function showStatus(status) {
  find("live", HTMLElement).hidden = false;
  find("version", HTMLElement).textContent = `ruminate ${status.version}`;
  showLoading(status.loading?.model, status.loading?.progress);
  const context = status.context_length.toLocaleString("en");
  find("device", HTMLElement).textContent = status.is_loaded ? `${status.device}; a context of ${context} tokens` : UNLOADED;
  find("requests", HTMLElement).replaceChildren(...requests(status));
  find("memory", HTMLElement).replaceChildren(memory(status));
  find("disk", HTMLElement).replaceChildren(disk(status));
}

/**
 * @param {string | undefined} model What is being loaded, if anything.
 * @param {import("./api.js").LoadProgress | null} [progress]
 */
export function showLoading(model, progress) {
  find("loading", HTMLElement).hidden = model === undefined;
  find("loading-text", HTMLElement).textContent = `Loading ${model ?? ""}${progress ? `: ${progress.text}` : "…"}`;
  const drawn = find("loading-bar", HTMLProgressElement);
  if (progress) drawn.value = progress.done_bytes / Math.max(progress.total_bytes, 1);
  else drawn.removeAttribute("value");
}

/** What was last seen of a server that does not answer is no longer true. */
export function clearStatus() {
  find("live", HTMLElement).hidden = true;
  find("device", HTMLElement).textContent = "Not connected.";
}

/** @param {import("./api.js").Status} status */
function requests({ requests, pending_prewarms }) {
  const note = (/** @type {string} */ text) => element("li", { className: "quiet" }, text);
  const listed = requests.slice(0, LISTED_REQUESTS);
  const items = listed.map((request) => element("li", { className: "quiet" }, request.route, progressBar(request)));
  if (requests.length > listed.length) items.push(note(`And ${requests.length - listed.length} more.`));
  if (pending_prewarms > 0) items.push(note("Preparing a conversation for its next message."));
  return items.length > 0 ? items : [note("None.")];
}

/** @param {import("./api.js").Status} status */
function memory({ memory }) {
  const segments = [
    tokenSegment("computed", memory.held_tokens, "in use"),
    tokenSegment("cached", memory.cached_tokens, "kept"),
    tokenSegment("rest", memory.free_tokens, "tokens free"),
  ];
  return bar(segments, `${size((memory.held_tokens + memory.cached_tokens) * memory.token_bytes)} taken`);
}

/** @param {import("./api.js").Status} status */
function disk({ disk }) {
  if (!disk) return element("p", { className: "quiet" }, "Off. With --cache-dir, the cache outlasts a restart.");
  const free = Math.max(disk.most_bytes - disk.bytes, 0);
  return bar([
    { colour: "cached", amount: disk.bytes, label: `${size(disk.bytes)} kept` },
    { colour: "rest", amount: free, label: `${size(free)} free` },
  ]);
}

/** @param {number} bytes */
function size(bytes) {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}
