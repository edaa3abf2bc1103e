// One conversation on the page, and the writing of its replies.
//
// Storage is the truth, as other tabs write to it too. Only the reply in progress is ahead of it.

import * as api from "./api.js";
import { Branches, isBlank } from "./branches.js";
import * as store from "./store.js";
import { TurnView } from "./turn.js";

/**
 * @typedef {import("./store.js").Conversation} Conversation
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {{turn: Turn, abort: AbortController, id: string | null}} Reply
 */

/** How often a reply in progress is saved, and so the most that a crash of the browser costs. */
const SAVE_MS = 1000;

export class Chat {
  conversation;
  /** Why the last Edit or Regenerate failed. */
  failure = "";
  #container;
  #onChange;
  #isStored;
  /** @type {Turn[]} */
  #branch = [];
  /**
   * The views, by turn id. They are kept, as one may hold an edit that has not been sent.
   * @type {Map<string, TurnView>}
   */
  #views = new Map();
  /** @type {Reply | undefined} */
  #reply;
  /** @type {AbortController | undefined} */
  #prefill;

  /**
   * @param {Conversation} conversation
   * @param {HTMLElement} container An element that is this chat's alone, as its reply may end after it has been left.
   * @param {(chat: Chat) => void} onChange Called when a reply starts or ends, or another branch is shown.
   */
  constructor(conversation, container, onChange) {
    this.conversation = conversation;
    this.#container = container;
    this.#onChange = onChange;
    this.#isStored = store.exists(conversation.id);
    this.update();
  }

  get isBusy() {
    return this.#reply !== undefined;
  }

  get isDeleted() {
    return this.#isStored && !store.exists(this.conversation.id);
  }

  /** Shows what storage has now. */
  update() {
    this.conversation = store.load(this.conversation.id) ?? this.conversation;
    const { mode, shown, turns } = this.conversation;
    const writing = this.#reply?.turn;
    const branches = new Branches(turns.map((turn) => (turn.id === writing?.id ? writing : turn)));
    this.#branch = branches.through(writing?.id ?? shown);
    const roots = this.#branch.map((turn) => {
      const view = this.#viewOf(turn);
      const isLast = turn === this.#branch.at(-1);
      view.update(turn, { mode, isLast, isBusy: this.isBusy, versions: branches.versions(turn) });
      return view.root;
    });
    // Views that stay are not moved, which would take the focus and the selection from them.
    const staying = roots.filter((root, index) => root === this.#container.children[index]).length;
    for (const root of [...this.#container.children].slice(staying)) root.remove();
    this.#container.append(...roots.slice(staying));
  }

  /** @param {Partial<Omit<Conversation, "id" | "turns">>} changes */
  set(changes) {
    this.conversation = { ...(store.load(this.conversation.id) ?? this.conversation), ...changes };
    if (store.exists(this.conversation.id)) store.save(this.conversation);
    this.update();
  }

  stop() {
    this.saveReply();
    this.#reply?.abort.abort();
    this.#prefill?.abort();
  }

  /** Has the server compute the branch that is shown, so that the next message waits only for itself. */
  prefill() {
    this.#prefill?.abort();
    if (this.isBusy || this.isDeleted || this.#branch.length === 0) return;
    this.#prefill = new AbortController();
    // After a failure the next message only takes longer, and reports any error that is still there.
    api.prefill(request(this.#branch, this.conversation), this.#prefill.signal).catch(() => {});
  }

  saveReply() {
    if (this.#reply && !this.isDeleted) store.saveTurn(this.conversation.id, this.#reply.turn);
  }

  /** @param {api.Status} status */
  showProgress(status) {
    const own = status.requests.find((request) => request.id === this.#reply?.id);
    if (own && this.#reply) this.#viewOf(this.#reply.turn).showProgress(own);
  }

  /**
   * @param {string} question
   * @param {Turn} [replaced] The turn to make a new version of. Its branch stays in view unless that succeeds.
   */
  async ask(question, replaced) {
    if (this.isBusy) return;
    this.#prefill?.abort();
    this.update();
    const oldEnd = this.#branch.at(-1);
    const hasFallback = replaced !== undefined && (!isBlank(replaced) || replaced.id !== oldEnd?.id);
    const reply = this.#begin(question, replaced ? replaced.parent : (oldEnd?.id ?? null));
    const { turn } = reply;
    this.set({ updated: Date.now(), shown: hasFallback ? oldEnd?.id : turn.id });
    this.#onChange(this);

    await this.#write(reply);
    const fallsBack = hasFallback && (turn.state === "failed" || (turn.state === "stopped" && isBlank(turn)));
    if (fallsBack && turn.error) this.failure = `${turn.error} The chat is as it was.`;
    if (replaced && !fallsBack) this.#viewOf(replaced).closeEditor();
    this.saveReply();
    this.#reply = undefined;
    this.set({ shown: fallsBack ? oldEnd?.id : turn.id });
    this.#onChange(this);
  }

  /**
   * @param {string} question
   * @param {string | null} parent
   */
  #begin(question, parent) {
    if (!this.#isStored) store.save(this.conversation);
    this.#isStored = true;
    this.failure = "";
    const order = (this.conversation.turns.at(-1)?.order ?? -1) + 1;
    /** @type {Turn} */
    const turn = { id: store.newId(), parent, order, question, reasoning: "", answer: "", state: "writing" };
    this.conversation.turns.push(turn);
    this.#reply = { turn, abort: new AbortController(), id: null };
    this.saveReply();
    return this.#reply;
  }

  /** @param {Reply} reply */
  async #write(reply) {
    const { turn, abort } = reply;
    const history = [...this.#branch.slice(0, this.#branch.indexOf(turn)), turn];
    const saver = setInterval(() => this.saveReply(), SAVE_MS);
    try {
      const { id, chunks } = await api.chat(request(history, this.conversation), abort.signal);
      reply.id = id;
      for await (const chunk of chunks) {
        const wasBlank = isBlank(turn);
        applyChunk(turn, chunk);
        this.#viewOf(turn).showText();
        if (wasBlank && !isBlank(turn)) {
          this.saveReply();
          this.set({ shown: turn.id });
        }
      }
    } catch (error) {
      turn.state = abort.signal.aborted ? "stopped" : "failed";
      if (turn.state === "failed") turn.error = api.errorMessage(error);
    }
    clearInterval(saver);
  }

  /** @param {Turn} turn */
  #viewOf(turn) {
    let view = this.#views.get(turn.id);
    if (!view) {
      view = new TurnView(turn, { resend: (question, old) => this.ask(question, old), show: (id) => this.#show(id) });
      this.#views.set(turn.id, view);
    }
    return view;
  }

  /** @param {string} id */
  #show(id) {
    this.failure = "";
    this.set({ shown: id });
    this.#views.get(id)?.focusVersions();
    this.#onChange(this);
  }
}

/**
 * The whole history goes back in either mode; the flag decides what the model sees of it.
 * @param {Turn[]} turns
 * @param {Conversation} conversation
 */
function request(turns, { id, mode, thinks }) {
  const messages = [];
  for (const { question, reasoning, answer } of turns) {
    messages.push({ role: "user", content: question });
    if (reasoning || answer) messages.push({ role: "assistant", content: answer, reasoning_content: reasoning });
  }
  // `enable_thinking` is left out while on, so that a model that never thinks has nothing to remark on.
  const thinking = { clear_thinking: mode === "interleaved", enable_thinking: thinks ? undefined : false };
  return { messages, ...thinking, cache_salt: store.salt(id) };
}

/**
 * @param {Turn} turn
 * @param {any} chunk
 */
function applyChunk(turn, chunk) {
  const { delta, finish_reason } = chunk.choices[0];
  turn.reasoning += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  if (!finish_reason) return;
  turn.state = finish_reason === "length" ? "cut" : "done";
  turn.report = { timings: chunk.timings, thinking: chunk.thinking, cache_miss: chunk.cache_miss };
}
