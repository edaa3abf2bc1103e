// How chats and settings are stored.
//
// Invariant: each turn has a key of its own, which only the tab that asked for it writes. So no tab can overwrite
// another's text, and no lock is needed. Deleting a turn leaves a tombstone under its key. A chat exists for as long
// as its own key does.

import * as storage from "./storage.js";

/**
 * @typedef {"interleaved" | "preserved"} Mode
 *
 * @typedef {object} Report What the server says at the end of a reply.
 * @property {{cache_n: number, prompt_n: number, prompt_ms: number, predicted_n: number, predicted_ms: number}} timings
 * @property {{mode: Mode, note?: string}} thinking
 * @property {{cause: string, detail: string}} [cache_miss]
 *
 * @typedef {{name: string, text: string, image?: string}} Attachment A picture has a data URL, and no text.
 *
 * @typedef {object} Turn
 * @property {string} id
 * @property {string | null} parent The turn before it. Turns with one parent are versions of each other.
 * @property {number} order Greater than that of every turn that its tab knew of.
 * @property {string} question
 * @property {Attachment[]} [files]
 * @property {string} [model] The model that answered.
 * @property {string} reasoning
 * @property {string} answer
 * @property {"writing" | "done" | "cut" | "stopped" | "failed"} state
 * @property {string} [error]
 * @property {Report} [report]
 * @property {boolean} [deleted]
 *
 * @typedef {object} Conversation
 * @property {string} id
 * @property {number} updated
 * @property {Mode} mode
 * @property {boolean} thinks
 * @property {string} system
 * @property {Record<string, number>} sampling Fields of a request.
 * @property {string} [model]
 * @property {string} [shown] A turn of the branch that is shown.
 * @property {Turn[]} turns The turns of all branches, in order.
 */

const VERSION = 3;
const CHAT_PREFIX = "ruminate.chat.";
const TURN_PREFIX = "ruminate.turn.";
const DRAFT_PREFIX = "ruminate.draft.";
const DELETED_PREFIX = "ruminate.deleted.";

/** @param {"key" | "theme"} name */
export function setting(name) {
  return storage.get(`ruminate.${name}`) ?? "";
}

/**
 * @param {"key" | "theme"} name
 * @param {string} value
 */
export function setSetting(name, value) {
  storage.set(`ruminate.${name}`, value);
}

export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/**
 * @param {Mode} mode
 * @returns {Conversation}
 */
export function create(mode) {
  return { id: newId(), updated: Date.now(), mode, thinks: true, system: "", sampling: {}, turns: [] };
}

/**
 * @param {string} id
 * @param {string[]} keys All the keys in storage.
 * @returns {Conversation | undefined}
 */
export function load(id, keys = storage.keys()) {
  const record = chatRecord(id);
  if (!record) return undefined;
  // Version 1 had a chat's turns in its own record. They stay there, as a copy might not fit.
  const first = (record.turns ?? []).map((/** @type {object} */ turn, /** @type {number} */ order) => {
    return { ...turn, id: String(order), parent: order ? String(order - 1) : null, order };
  });
  const turns = [...first, ...turnKeys(id, keys).map(parsed)].filter(isTurn);
  turns.sort((a, b) => a.order - b.order || a.id.localeCompare(b.id));
  const { updated, mode, thinks, system = "", sampling = {}, model, shown } = record;
  return { id, updated, mode, thinks, system, sampling, model, shown, turns: withoutDeleted(turns) };
}

/**
 * What followed a deleted turn now follows its parent.
 * @param {Turn[]} turns In order.
 */
function withoutDeleted(turns) {
  /** @type {Map<string | null, string | null>} */
  const heirs = new Map();
  for (const turn of turns) {
    const heir = heirs.get(turn.parent);
    if (heir !== undefined) turn.parent = heir;
    if (turn.deleted) heirs.set(turn.id, turn.parent);
  }
  return turns.filter((turn) => !turn.deleted);
}

/** The stored chats, newest first. */
export function list() {
  const keys = storage.keys();
  const ids = keys.filter((key) => key.startsWith(CHAT_PREFIX)).flatMap((key) => chatOf(key) ?? []);
  const chats = ids.flatMap((id) => load(id, keys) ?? []).filter((chat) => chat.turns.length > 0 || chat.system);
  return chats.sort((a, b) => b.updated - a.updated);
}

/** @param {string} id */
export function exists(id) {
  return storage.get(CHAT_PREFIX + id) !== undefined;
}

/**
 * The `cache_salt` of a chat's requests, which lets the server forget this chat alone.
 * @param {string} id
 */
export function salt(id) {
  return `page:${id}`;
}

/**
 * Whether all of a chat's requests had its salt. Earlier releases sent none.
 * @param {string} id
 */
export function isSalted(id) {
  return chatRecord(id)?.salted === true;
}

/**
 * Saves a chat, but not its turns.
 * @param {Conversation} conversation
 */
export function save({ id, updated, mode, thinks, system, sampling, model, shown }) {
  const fields = { id, updated, mode, thinks, system, sampling, model, shown };
  const record = { ...(chatRecord(id) ?? { salted: true }), version: VERSION, ...fields };
  storage.set(CHAT_PREFIX + id, JSON.stringify(record));
}

/**
 * A reply in progress is kept as stopped, which a reload makes it.
 * @param {string} id The chat's id.
 * @param {Turn} turn
 */
export function saveTurn(id, turn) {
  const key = `${TURN_PREFIX}${id}.${turn.id}`;
  const state = turn.state === "writing" ? "stopped" : turn.state;
  // Another tab may have deleted the turn while it was being written.
  if (!parsed(key)?.deleted) storage.set(key, JSON.stringify({ ...turn, state }));
}

/**
 * @param {string} id The chat's id.
 * @param {Turn} turn
 */
export function removeTurn(id, { id: turnId, parent, order }) {
  const tombstone = { id: turnId, parent, order, question: "", reasoning: "", answer: "", deleted: true };
  const key = `${TURN_PREFIX}${id}.${turnId}`;
  const record = chatRecord(id);
  saveDraft(id, turnId, undefined);
  if (storage.get(key) !== undefined) {
    storage.set(key, JSON.stringify(tombstone));
  } else if (record?.turns?.[order]) {
    record.turns[order] = tombstone;
    storage.set(CHAT_PREFIX + id, JSON.stringify(record));
  }
}

/** @param {string} id */
export function remove(id) {
  const keys = storage.keys();
  const drafts = keys.filter((key) => key.startsWith(`${DRAFT_PREFIX}${id}.`));
  for (const key of [CHAT_PREFIX + id, ...turnKeys(id, keys), ...drafts]) storage.remove(key);
}

/**
 * Something that was typed or attached, and has not been sent.
 * @param {string} id The chat's id. All chats that have no message yet share their drafts.
 * @param {string} part
 */
export function draft(id, part) {
  return parsed(draftKey(id, part));
}

/**
 * @param {string} id
 * @param {string} part
 * @param {unknown} value `undefined` removes the draft.
 */
export function saveDraft(id, part, value) {
  if (value === undefined) storage.remove(draftKey(id, part));
  else storage.set(draftKey(id, part), JSON.stringify(value));
}

/** @param {string} key */
export function isDraft(key) {
  return key.startsWith(DRAFT_PREFIX);
}

/**
 * @param {string} id
 * @param {string} part
 */
function draftKey(id, part) {
  return `${DRAFT_PREFIX}${exists(id) ? id : "new"}.${part}`;
}

/**
 * Notes that the server has yet to forget a chat.
 * @param {string} id
 */
export function markDeleted(id) {
  storage.set(DELETED_PREFIX + id, String(Date.now()));
}

/** The chats that the server has yet to forget, each with the time of its deletion. */
export function deleted() {
  const keys = storage.keys().filter((key) => key.startsWith(DELETED_PREFIX));
  return keys.map((key) => ({ id: key.slice(DELETED_PREFIX.length), time: deletionTime(key) }));
}

/**
 * The note stays if it is newer than `time`, as another tab has then used the chat since.
 * @param {string} id
 * @param {number} time
 */
export function markForgotten(id, time) {
  if (deletionTime(DELETED_PREFIX + id) === time) storage.remove(DELETED_PREFIX + id);
}

/** Saves what had found no room, unless its chat has been deleted since. */
export function retry() {
  for (const id of unsaved()) {
    if (!exists(id)) remove(id);
  }
  storage.drain();
}

/** The chats that would lose something if this tab were closed. */
export function unsaved() {
  return new Set(storage.overflowKeys().flatMap((key) => chatOf(key) ?? []));
}

/**
 * The chat that a key is a part of.
 * @param {string} key
 */
export function chatOf(key) {
  return key.startsWith(CHAT_PREFIX) || key.startsWith(TURN_PREFIX) ? key.split(".")[2] : undefined;
}

/** @param {string} key */
function deletionTime(key) {
  return Number(storage.get(key)) || 0;
}

/** @param {string} id */
function chatRecord(id) {
  const record = parsed(CHAT_PREFIX + id);
  return [1, 2, VERSION].includes(record?.version) && Array.isArray(record.turns ?? []) ? record : undefined;
}

/**
 * @param {string} id
 * @param {string[]} keys
 */
function turnKeys(id, keys) {
  const prefix = `${TURN_PREFIX}${id}.`;
  return keys.filter((key) => key.startsWith(prefix));
}

/** @param {string} key */
function parsed(key) {
  return storage.attempt(() => JSON.parse(storage.get(key) ?? ""));
}

/**
 * @param {any} turn
 * @returns {turn is Turn}
 */
export function isTurn(turn) {
  return ["id", "question", "reasoning", "answer"].every((field) => typeof turn?.[field] === "string");
}
