// A branch of a chat as the API's messages.

import { isBlank } from "./branches.js";

/**
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {{type: "text", text: string} | {type: "image_url", image_url: {url: string}}} Part
 * @typedef {{role: string, content: string | Part[], reasoning_content?: string}} Message
 */

/**
 * A message that failed with no answer at all is left out: if it was refused, so would every later one be.
 * @param {Turn} turn
 */
export function isLeftOut(turn) {
  return turn.state === "failed" && isBlank(turn);
}

/**
 * The whole history goes back in either mode; the flag decides what the model sees of it.
 * @param {Turn[]} turns
 * @param {string} system
 */
export function toMessages(turns, system) {
  /** @type {Message[]} */
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of turns.filter((turn) => !isLeftOut(turn))) {
    messages.push({ role: "user", content: userContent(turn) });
    if (!isBlank(turn)) messages.push({ role: "assistant", content: turn.answer, reasoning_content: turn.reasoning });
  }
  return messages;
}

/**
 * The pictures come first, then the text files, and then the question.
 * @param {Turn} turn
 * @returns {Message["content"]}
 */
function userContent({ files = [], question }) {
  const text = [...files.filter(({ image }) => !image).map(quoted), question].filter(Boolean).join("\n\n");
  /** @type {Part[]} */
  const pictures = files.flatMap(({ image }) => (image ? { type: "image_url", image_url: { url: image } } : []));
  return pictures.length > 0 ? [...pictures, { type: "text", text }] : text;
}

/**
 * The fence is longer than any in the file, so the file cannot end it. The server keeps role markers as text.
 * @param {import("./store.js").Attachment} file
 */
function quoted({ name, text }) {
  const longest = (text.match(/`{3,}/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `File ${JSON.stringify(name)}:\n${fence}\n${text}${text.endsWith("\n") ? "" : "\n"}${fence}`;
}
