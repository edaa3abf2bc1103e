// One conversation on the page, and the writing of its replies.
//
// Storage is the truth, as other tabs write to it too. Only the reply in progress is ahead of it.

import * as api from "./api.js";
import { Branches, isBlank } from "./branches.js";
import { fateOnServer } from "./chat-list.js";
import { deleteChat, forgetChat } from "./forgetting.js";
import { toMessages } from "./messages.js";
import { mayPrefill, modelFor, thinkingOf } from "./models.js";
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
  /** Settles once the latest reply has ended. */
  #asking = Promise.resolve();
  /** @type {AbortController | undefined} */
  #prefill;

  /**
   * @param {Conversation} conversation
   * @param {HTMLElement} container An element that is this chat's alone, as its reply may end after it has been left.
   * @param {(chat: Chat) => void} onChange Called when a reply starts or ends, or the turns in view change.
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
    const { id, system, sampling, model } = this.conversation;
    if (store.exists(id)) store.save(this.conversation);
    else if (!this.#isStored) store.saveDraft(id, "settings", { system, sampling, model });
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
    const { signal } = this.#prefill;
    mayPrefill(this.conversation)
      .then((may) => (may ? api.prefill(request(this.#branch, this.conversation), signal) : undefined))
      // After a failure the next message only takes longer, and reports any error that is still there.
      .catch(() => {});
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
   * @param {store.Attachment[]} files
   * @param {Turn} [replaced] The turn to make a new version of. Its branch stays in view unless that succeeds.
   */
  ask(question, files, replaced) {
    if (!this.isBusy) this.#asking = this.#ask(question, files, replaced);
  }

  /**
   * An edit that was begun before the reply in progress takes its place.
   * @param {string} question
   * @param {Turn} replaced
   */
  async #resend(question, replaced) {
    const writing = this.#reply?.turn;
    if (writing?.parent === replaced.parent && writing.question === question) return;
    this.stop();
    await this.#asking;
    this.ask(question, replaced.files ?? [], replaced);
  }

  /**
   * @param {string} question
   * @param {store.Attachment[]} files
   * @param {Turn} [replaced]
   */
  async #ask(question, files, replaced) {
    this.#prefill?.abort();
    this.update();
    const oldEnd = this.#branch.at(-1);
    const hasFallback = replaced !== undefined && (!isBlank(replaced) || replaced.id !== oldEnd?.id);
    const reply = this.#begin(question, files, replaced ? replaced.parent : (oldEnd?.id ?? null));
    const { turn } = reply;
    const model = this.conversation.model ?? modelFor(this.conversation)?.id;
    this.set({ updated: Date.now(), model, shown: hasFallback ? oldEnd?.id : turn.id });
    this.#onChange(this);

    await this.#write(reply);
    const fallsBack = hasFallback && (turn.state === "failed" || (turn.state === "stopped" && isBlank(turn)));
    if (fallsBack && turn.error) this.failure = `${turn.error} The chat is as it was.`;
    if (replaced && !fallsBack) this.#viewOf(replaced).question.closeEditor();
    this.saveReply();
    this.#reply = undefined;
    this.set({ shown: fallsBack ? oldEnd?.id : turn.id });
    this.#onChange(this);
  }

  /**
   * @param {string} question
   * @param {store.Attachment[]} files
   * @param {string | null} parent
   */
  #begin(question, files, parent) {
    if (!this.#isStored) {
      store.saveDraft(this.conversation.id, "settings", undefined);
      store.save(this.conversation);
    }
    this.#isStored = true;
    this.failure = "";
    const order = (this.conversation.turns.at(-1)?.order ?? -1) + 1;
    /** @type {Turn} */
    const turn = { id: store.newId(), parent, order, question, reasoning: "", answer: "", state: "writing" };
    if (files.length > 0) turn.files = files;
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
        this.#viewOf(turn).showTextSoon();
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
      const chatId = this.conversation.id;
      // The turn's parent changes if that is deleted.
      const current = () => this.conversation.turns.find(({ id }) => id === turn.id) ?? turn;
      view = new TurnView(turn, {
        resend: (question) => this.#resend(question, current()),
        remove: () => this.#remove(current()),
        show: (id) => this.#show(id),
        draft: () => store.draft(chatId, turn.id),
        saveDraft: (text) => store.saveDraft(chatId, turn.id, text),
      });
      this.#views.set(turn.id, view);
    }
    return view;
  }

  /** @param {Turn} turn */
  #remove(turn) {
    const { id, turns, system } = this.conversation;
    if (!confirm(`Delete this message and its answer? ${fateOnServer(id)}`)) return;
    this.stop();
    this.#views.delete(turn.id);
    if (turns.length === 1 && !system) {
      deleteChat(id);
    } else {
      store.removeTurn(id, turn);
      forgetChat(id);
      this.set({ shown: this.#branch.findLast((other) => other.id !== turn.id)?.id });
    }
    this.#onChange(this);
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
 * @param {Turn[]} turns
 * @param {Conversation} conversation
 */
function request(turns, conversation) {
  const { id, mode, thinks, system, sampling, model } = conversation;
  // `enable_thinking` is left out unless it can turn thinking off, so that the server has nothing to remark on.
  const skipsThinking = !thinks && thinkingOf(conversation).can_skip;
  const thinking = { clear_thinking: mode === "interleaved", enable_thinking: skipsThinking ? false : undefined };
  return { ...sampling, model, messages: toMessages(turns, system), ...thinking, cache_salt: store.salt(id) };
}

/**
 * @param {Turn} turn
 * @param {any} chunk
 */
function applyChunk(turn, chunk) {
  const { delta, finish_reason } = chunk.choices[0];
  turn.model = chunk.model;
  turn.reasoning += delta.reasoning_content ?? "";
  turn.answer += delta.content ?? "";
  if (!finish_reason) return;
  turn.state = finish_reason === "length" ? "cut" : "done";
  turn.report = { timings: chunk.timings, thinking: chunk.thinking, cache_miss: chunk.cache_miss };
}
