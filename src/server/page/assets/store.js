// What the browser keeps: each chat under a key of its own, so that two tabs on two chats lose nothing.

/**
 * @typedef {"interleaved" | "preserved"} Mode
 *
 * @typedef {object} Report What the server says at the end of a reply.
 * @property {{cache_n: number, prompt_n: number, prompt_ms: number, predicted_n: number, predicted_ms: number}} timings
 * @property {{mode: Mode, note?: string}} thinking
 * @property {{cause: string, detail: string}} [cache_miss]
 *
 * @typedef {object} Turn
 * @property {string} question
 * @property {string} reasoning
 * @property {string} answer
 * @property {"writing" | "done" | "cut" | "stopped" | "failed"} state
 * @property {string} [error]
 * @property {Report} [report]
 *
 * @typedef {object} Conversation
 * @property {1} version
 * @property {string} id
 * @property {number} updated
 * @property {Mode} mode
 * @property {boolean} thinks
 * @property {Turn[]} turns
 */

const CHAT_PREFIX = "ruminate.chat.";

/** Settings for this visit, where the browser refuses to keep them. */
const unsaved = new Map();

/**
 * @param {"key" | "theme"} name
 * @returns {string}
 */
export function setting(name) {
  return unsaved.get(name) ?? attempt(() => localStorage.getItem(`ruminate.${name}`)) ?? "";
}

/**
 * @param {"key" | "theme"} name
 * @param {string} value
 */
export function setSetting(name, value) {
  unsaved.set(name, value);
  attempt(() => localStorage.setItem(`ruminate.${name}`, value));
}

/**
 * @param {Mode} mode
 * @returns {Conversation}
 */
export function create(mode) {
  const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  return { version: 1, id, updated: Date.now(), mode, thinks: true, turns: [] };
}

/**
 * @param {string} id
 * @returns {Conversation | undefined}
 */
export function load(id) {
  const stored = attempt(() => JSON.parse(localStorage.getItem(CHAT_PREFIX + id) ?? ""));
  return stored?.version === 1 ? stored : undefined;
}

/** Newest first. */
export function list() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  const ids = keys.filter((key) => key.startsWith(CHAT_PREFIX)).map((key) => key.slice(CHAT_PREFIX.length));
  return ids.flatMap((id) => load(id) ?? []).sort((a, b) => b.updated - a.updated);
}

/**
 * Returns whether the browser took it. A reply in progress is kept as stopped, which a reload makes it.
 * @param {Conversation} conversation
 */
export function save(conversation) {
  const turns = conversation.turns.map((turn) => (turn.state === "writing" ? { ...turn, state: "stopped" } : turn));
  const write = () => {
    localStorage.setItem(CHAT_PREFIX + conversation.id, JSON.stringify({ ...conversation, turns }));
    return true;
  };
  return attempt(write) ?? false;
}

/** @param {string} id */
export function remove(id) {
  attempt(() => localStorage.removeItem(CHAT_PREFIX + id));
}

/**
 * Storage may be full, damaged or turned off.
 * @template T
 * @param {() => T} use
 */
function attempt(use) {
  try {
    return use();
  } catch {
    return undefined;
  }
}
