// Chats in a file. `ruminate chat` saves and resumes the same format, and reads only a chat's `messages`.
//
// Invariant: an import adds chats, and never changes one that is here.

import { UserError } from "./api.js";
import { Branches } from "./branches.js";
import { SAMPLING_FIELDS } from "./chat-settings.js";
import { element } from "./dom.js";
import { toMessages } from "./messages.js";
import { isPictureUrl } from "./pictures.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

const FORMAT = "ruminate-chats";
const VERSION = 1;
const MAX_BYTES = 64_000_000;
const STATES = ["done", "cut", "stopped", "failed"];
const TIMINGS = ["cache_n", "prompt_n", "prompt_ms", "predicted_n", "predicted_ms"];

/** @param {store.Conversation[]} conversations */
export function download(conversations) {
  const chats = conversations.map(({ mode, thinks, ...page }) => {
    return { mode, thinks, messages: toMessages(new Branches(page.turns).through(page.shown), page.system), page };
  });
  const contents = JSON.stringify({ format: FORMAT, version: VERSION, chats }, null, 2);
  const href = URL.createObjectURL(new Blob([contents], { type: "application/json" }));
  const name = chats.length === 1 ? `chat-${chats[0].page.id}` : `chats-${new Date().toISOString().slice(0, 10)}`;
  element("a", { href, download: `ruminate-${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Imports all of a file's chats, or throws and imports none. Returns a sentence that says what was done.
 * @param {File} file
 */
export async function importFile(file) {
  if (file.size > MAX_BYTES) throw new UserError("It is larger than 64 MB; export fewer chats at once.");
  const text = await file.text();
  const contents = storage.attempt(() => JSON.parse(text));
  if (contents?.format !== FORMAT || !Array.isArray(contents.chats)) {
    throw new UserError("It holds no chats; choose a file from Export, or from /save in the terminal.");
  }
  if (contents.version !== VERSION) throw new UserError("A later release wrote it; upgrade ruminate.");
  /** @type {store.Conversation[]} */
  const chats = contents.chats.map(readChat);
  const fresh = chats.filter((chat) => !isHere(chat));
  for (const chat of fresh) {
    const id = store.exists(chat.id) ? store.newId() : chat.id;
    store.save({ ...chat, id });
    for (const turn of chat.turns) store.saveTurn(id, turn);
  }
  const known = chats.length - fresh.length;
  return `Imported ${fresh.length} ${fresh.length === 1 ? "chat" : "chats"}${known ? `; ${known} already here` : ""}.`;
}

/** @param {store.Conversation} chat */
function isHere({ id, system, turns }) {
  const own = store.exists(id) ? store.load(id) : undefined;
  const answers = new Map(own?.turns.map((turn) => [turn.id, turn.answer]));
  return own?.system === system && turns.every((turn) => answers.get(turn.id) === turn.answer);
}

/**
 * Takes only the fields that are known, each only if it has its type.
 * @param {any} chat
 * @returns {store.Conversation}
 */
function readChat(chat) {
  const page = chat?.page ?? fromMessages(chat?.messages);
  if (!Array.isArray(page.turns) || !page.turns.every(isWhole)) throw new UserError("A chat in it is damaged; export it again.");
  const sampling = SAMPLING_FIELDS.map((name) => [name, page.sampling?.[name]]).filter(([, value]) => Number.isFinite(value));
  return {
    id: isId(page.id) && page.id !== "new" ? page.id : store.newId(),
    updated: Number.isFinite(page.updated) ? page.updated : Date.now(),
    mode: chat.mode === "preserved" ? "preserved" : "interleaved",
    thinks: chat.thinks !== false,
    system: textOf(page.system) ?? "",
    sampling: Object.fromEntries(sampling),
    model: textOf(page.model),
    shown: textOf(page.shown),
    turns: page.turns.map(readTurn),
  };
}

/** @param {any} messages */
function fromMessages(messages) {
  if (!Array.isArray(messages)) return {};
  /** @type {Partial<store.Turn>[]} */
  const turns = [];
  let system = "";
  for (const [index, message] of messages.entries()) {
    const last = turns.at(-1);
    if (message?.role === "system" && index === 0 && typeof message.content === "string") {
      system = message.content;
    } else if (message?.role === "user") {
      const id = String(turns.length);
      turns.push({ id, parent: last?.id ?? null, ...fromUserContent(message.content), reasoning: "", answer: "", state: "stopped" });
    } else if (message?.role === "assistant" && last?.state === "stopped" && !message.tool_calls) {
      Object.assign(last, { reasoning: message.reasoning_content ?? "", answer: message.content, state: "done" });
    } else {
      throw new UserError(`The page cannot show its message ${index + 1}; open it with \`ruminate chat --resume\`.`);
    }
  }
  return { system, turns };
}

/** @param {any} content */
function fromUserContent(content) {
  if (!Array.isArray(content)) return { question: content };
  const pictures = content.filter((part) => part?.type !== "text");
  const files = pictures.map((part, index) => ({ name: `Picture ${index + 1}`, text: "", image: part?.image_url?.url ?? "" }));
  const question = content.flatMap((part) => (part?.type === "text" ? part.text : [])).join(" ");
  return { question, files };
}

/** @param {any} turn */
function isWhole(turn) {
  const files = turn?.files ?? [];
  return store.isTurn(turn) && isId(turn.id) && Array.isArray(files) && files.every(isFile);
}

/** @param {any} file */
function isFile(file) {
  return typeof file?.name === "string" && typeof file.text === "string" && (!("image" in file) || isPictureUrl(file.image));
}

/**
 * @param {any} turn
 * @param {number} order
 * @returns {store.Turn}
 */
function readTurn({ id, parent, question, files, model, reasoning, answer, state, error, report }, order) {
  return {
    id,
    parent: textOf(parent) ?? null,
    order,
    question,
    files,
    model: textOf(model),
    reasoning,
    answer,
    state: STATES.includes(state) ? state : "stopped",
    error: textOf(error),
    report: isReport(report) ? report : undefined,
  };
}

/** @param {any} report */
function isReport(report) {
  const { timings, thinking, cache_miss: miss } = report ?? {};
  const texts = [thinking?.mode, thinking?.note ?? "", ...(miss ? [miss.cause, miss.detail] : [])];
  return TIMINGS.every((name) => Number.isFinite(timings?.[name])) && texts.every((text) => typeof text === "string");
}

/**
 * An id becomes part of a key and of an address.
 * @param {unknown} id
 */
function isId(id) {
  return typeof id === "string" && /^[0-9a-z]{1,32}$/.test(id);
}

/** @param {unknown} value */
function textOf(value) {
  return typeof value === "string" ? value : undefined;
}
