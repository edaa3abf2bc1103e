// One conversation on the page, and the writing of its replies.

import * as api from "./api.js";
import { TurnView } from "./turn.js";

/**
 * @typedef {import("./store.js").Conversation} Conversation
 * @typedef {import("./store.js").Turn} Turn
 */

export class Chat {
  conversation;
  #place;
  #changed;
  /** @type {TurnView[]} */
  #views = [];
  /** @type {{abort: AbortController, id: string | null} | undefined} */
  #reply;

  /**
   * @param {Conversation} conversation
   * @param {HTMLElement} place
   * @param {(chat: Chat) => void} changed Called when a reply starts or ends.
   */
  constructor(conversation, place, changed) {
    this.conversation = conversation;
    this.#place = place;
    this.#changed = changed;
    place.replaceChildren();
    for (const turn of conversation.turns) this.#addView(turn);
    this.update();
  }

  get isBusy() {
    return this.#reply !== undefined;
  }

  update() {
    for (const index of this.#views.keys()) this.#updateView(index);
  }

  stop() {
    this.#reply?.abort.abort();
  }

  /** @param {api.Status} status */
  showProgress(status) {
    const own = status.requests.find((request) => request.id === this.#reply?.id);
    if (own) this.#views.at(-1)?.showProgress(own);
  }

  /**
   * @param {string} question
   * @param {number} index The turns from here on are replaced.
   */
  async ask(question, index = this.conversation.turns.length) {
    if (this.isBusy) return;
    /** @type {Turn} */
    const turn = { question, reasoning: "", answer: "", state: "writing" };
    this.conversation.turns.splice(index, Infinity, turn);
    this.conversation.updated = Date.now();
    for (const view of this.#views.splice(index)) view.root.remove();
    this.#addView(turn);

    const reply = (this.#reply = { abort: new AbortController(), id: /** @type {string | null} */ (null) });
    this.update();
    this.#changed(this);
    try {
      const { id, chunks } = await api.chat(request(this.conversation), reply.abort.signal);
      reply.id = id;
      for await (const chunk of chunks) {
        takeIn(turn, chunk);
        this.#updateView(index);
      }
    } catch (error) {
      turn.state = reply.abort.signal.aborted ? "stopped" : "failed";
      if (turn.state === "failed") turn.error = api.explain(error);
    }
    this.#reply = undefined;
    this.update();
    this.#changed(this);
  }

  /** @param {Turn} turn */
  #addView(turn) {
    const index = this.#views.length;
    const view = new TurnView(turn, (question) => this.ask(question, index));
    this.#views.push(view);
    this.#place.append(view.root);
  }

  /** @param {number} index */
  #updateView(index) {
    const isLast = index === this.#views.length - 1;
    this.#views[index].update({ mode: this.conversation.mode, isLast, isBusy: this.isBusy });
  }
}

/**
 * The whole history goes back in either mode; the flag decides what the model sees of it.
 * @param {Conversation} conversation
 */
function request({ turns, mode, thinks }) {
  const messages = [];
  for (const { question, reasoning, answer } of turns) {
    messages.push({ role: "user", content: question });
    if (reasoning || answer) messages.push({ role: "assistant", content: answer, reasoning_content: reasoning });
  }
  // Left out while on, so that a model that never thinks has nothing to remark on.
  return { messages, clear_thinking: mode === "interleaved", enable_thinking: thinks ? undefined : false };
}

/**
 * @param {Turn} turn
 * @param {any} chunk
 */
function takeIn(turn, chunk) {
  const { delta, finish_reason } = chunk.choices[0];
  turn.reasoning += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  if (!finish_reason) return;
  turn.state = finish_reason === "length" ? "cut" : "done";
  turn.report = { timings: chunk.timings, thinking: chunk.thinking, cache_miss: chunk.cache_miss };
}
