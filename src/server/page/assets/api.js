// The server's routes. Paths are relative, so that the page works under a proxy's prefix.

import { setting } from "./store.js";

/**
 * @typedef {object} OpenRequest
 * @property {string} id
 * @property {string} route
 * @property {"waiting" | "prefilling" | "generating"} state
 * @property {number} seconds
 * @property {number} prompt_tokens
 * @property {number} cached_tokens
 * @property {number} computed_tokens
 * @property {number} generated_tokens
 *
 * @typedef {{text: string, done_bytes: number, total_bytes: number}} LoadProgress
 *
 * @typedef {object} Model
 * @property {string} id
 * @property {boolean} is_loaded
 * @property {boolean} is_demo
 * @property {boolean | null} sees_images Known once it has been loaded.
 * @property {{thinks: boolean, can_skip: boolean, has_modes: boolean} | null} thinking Known once it has been loaded.
 *
 * @typedef {object} Status
 * @property {string} version
 * @property {string} model The one that was loaded last.
 * @property {boolean} is_loaded
 * @property {{model: string, progress: LoadProgress | null} | null} loading
 * @property {Model[]} models
 * @property {string} device
 * @property {number} context_length
 * @property {import("./store.js").Mode} mode
 * @property {OpenRequest[]} requests
 * @property {number} pending_prewarms
 * @property {{held_tokens: number, cached_tokens: number, free_tokens: number, token_bytes: number}} memory
 * @property {{bytes: number, most_bytes: number} | null} disk
 */

const UNREACHABLE = "The server cannot be reached. Is ruminate still running?";
const STARTING_RETRY_MS = 500;
const STATUS_TIMEOUT_MS = 10_000;
const FORGET_TIMEOUT_MS = 60_000;

/** A failure whose message is meant for the user. */
export class UserError extends Error {}

/** The server is loading its first model. */
export class StartingError extends UserError {
  /** @param {LoadProgress | undefined} progress */
  constructor(progress) {
    super("The model is still loading.");
    this.progress = progress;
  }
}

/**
 * @param {unknown} error
 */
export function errorMessage(error) {
  return error instanceof UserError ? error.message : UNREACHABLE;
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function call(path, options) {
  const key = setting("key").trim();
  // `fetch` throws on a character above U+00FF, which would hide that the key is wrong.
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { ...options, headers: key ? { authorization: `Bearer ${keyBytes}` } : {} });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new UserError(`${key ? "The API key is wrong." : "This server needs an API key."} Enter it under Server.`);
  }
  const body = await response.json().catch(() => undefined);
  if (body?.error?.code === "loading") throw new StartingError(body.error.progress);
  throw new UserError(body?.error?.message ?? `The server answered ${response.status}.`);
}

/** @returns {Promise<Status>} */
export async function status() {
  return (await call("status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).json();
}

/**
 * Sanitised HTML, or null for a text that is too long or too deeply nested.
 * @param {string} text
 * @param {boolean} highlight Whether to colour its code.
 * @returns {Promise<string | null>}
 */
export async function markdown(text, highlight) {
  const response = await call("page/markdown", { method: "POST", body: JSON.stringify({ text, highlight }) });
  return (await response.json()).html;
}

/**
 * Starts a reply, once the server has started. Returns the request's id, and its chunks as they arrive.
 * @param {object} request
 * @param {AbortSignal} signal
 */
export async function chat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  for (;;) {
    try {
      const response = await call("v1/chat/completions", { method: "POST", body, signal });
      return { id: response.headers.get("x-request-id"), chunks: chunks(response) };
    } catch (error) {
      if (!(error instanceof StartingError)) throw error;
      await new Promise((resume) => setTimeout(resume, STARTING_RETRY_MS));
    }
  }
}

/**
 * Has the server compute a history ahead of its next message, and write nothing.
 * @param {object} request
 * @param {AbortSignal} signal
 */
export async function prefill(request, signal) {
  const body = JSON.stringify({ ...request, prompt_cache_options: { prewarm: true } });
  await (await call("v1/chat/completions", { method: "POST", body, signal })).text();
}

/**
 * Has the server forget all that it keeps under a salt. The request goes on if the tab is closed.
 * @param {string} salt
 */
export async function forget(salt) {
  const query = new URLSearchParams({ cache_salt: salt });
  const signal = AbortSignal.timeout(FORGET_TIMEOUT_MS);
  await (await call(`cache?${query}`, { method: "DELETE", keepalive: true, signal })).text();
}

/** @param {Response} response */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new UserError(chunk.error.message);
      yield chunk;
    }
  }
  throw new UserError(UNREACHABLE);
}
