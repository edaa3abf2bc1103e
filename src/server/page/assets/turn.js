// One turn on the page: the question, the reasoning, the answer and what it cost.

import { bar, copyButton, element, smallButton, submitOnEnter, tokenSegment } from "./dom.js";
import { AnswerView } from "./markdown.js";
import { progressBar } from "./monitor.js";

/**
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {{mode: import("./store.js").Mode, isLast: boolean, isBusy: boolean, versions: Turn[]}} TurnContext
 *
 * @typedef {object} TurnActions
 * @property {(question: string, turn: Turn) => void} resend Asks for a new version of a turn.
 * @property {(id: string) => void} show Shows another version.
 */

/** Longer reasoning folds away once the answer starts. */
const OPEN_REASONING_CHARS = 300;
const ENDINGS = {
  writing: "",
  done: "",
  cut: "Cut off at the length limit.",
  stopped: "Stopped.",
  failed: "",
};

export class TurnView {
  root = element("article", { className: "turn" });
  #turn;
  #chat;
  /** @type {TurnContext | undefined} */
  #context;
  /** @type {HTMLFormElement | undefined} */
  #editor;
  #questionRow = element("div", { className: "asked" });
  #edit = smallButton("Edit", () => this.#openEditor());
  #summary = element("summary");
  #reasoningText = element("p");
  #reasoning = element("details", { className: "reasoning" }, this.#summary, this.#reasoningText);
  #isFoldedByUser = false;
  #answer = new AnswerView();
  #costs = element("div", { className: "costs" });
  #remarks = element("div");
  #actions = element("div", { className: "actions" });
  #copy = copyButton(() => this.#turn.answer);
  #regenerate = smallButton("Regenerate", () => this.#chat.resend(this.#turn.question, this.#turn));
  #earlier = smallButton("‹", () => this.#showVersion(-1));
  #position = element("span", { className: "quiet" });
  #later = smallButton("›", () => this.#showVersion(1));
  #versions = element("span", { className: "versions" }, this.#earlier, this.#position, this.#later);

  /**
   * @param {Turn} turn
   * @param {TurnActions} chat
   */
  constructor(turn, chat) {
    this.#turn = turn;
    this.#chat = chat;
    this.#earlier.ariaLabel = "Previous version";
    this.#later.ariaLabel = "Next version";
    this.#summary.onclick = () => (this.#isFoldedByUser = true);
    this.#questionRow.append(this.#edit, element("p", { className: "question" }, turn.question));
    this.#actions.append(this.#versions, this.#copy, this.#regenerate);
    this.root.append(this.#questionRow, this.#reasoning, this.#answer.root, this.#costs, this.#remarks, this.#actions);
  }

  /**
   * @param {Turn} turn
   * @param {TurnContext} context
   */
  update(turn, context) {
    const { isLast, isBusy, versions } = context;
    this.#turn = turn;
    this.#context = context;
    const isWriting = turn.state === "writing";
    this.root.ariaBusy = String(isWriting);
    this.root.dataset.state = turn.state;
    this.showText();
    this.#versions.hidden = versions.length < 2 || isBusy;
    this.#position.textContent = `${versions.indexOf(turn) + 1} of ${versions.length}`;
    this.#earlier.disabled = turn === versions[0];
    this.#later.disabled = turn === versions.at(-1);
    this.#edit.disabled = isBusy;
    this.#actions.hidden = isWriting;
    this.#copy.disabled = !turn.answer;
    this.#regenerate.hidden = !isLast;
    this.#regenerate.textContent = turn.state === "failed" ? "Try again" : "Regenerate";
    if (isWriting) return;
    this.#costs.replaceChildren(...(turn.report ? [costBar(turn.report)] : []));
    this.#remarks.replaceChildren(...remarks(turn));
  }

  showText() {
    this.#showReasoning(this.#context?.mode);
    this.#answer.show(this.#turn.answer);
  }

  focusVersions() {
    (this.#earlier.disabled ? this.#later : this.#earlier).focus();
  }

  closeEditor() {
    this.#editor?.remove();
    this.#editor = undefined;
    this.#edit.hidden = false;
  }

  /** @param {import("./api.js").OpenRequest} request */
  showProgress(request) {
    this.#costs.replaceChildren(progressBar(request));
  }

  /** @param {number} step */
  #showVersion(step) {
    const versions = this.#context?.versions ?? [];
    this.#chat.show(versions[versions.indexOf(this.#turn) + step].id);
  }

  /** @param {TurnContext["mode"] | undefined} mode */
  #showReasoning(mode) {
    const { state, answer } = this.#turn;
    const reasoning = this.#turn.reasoning.trim();
    const isWriting = state === "writing";
    const isThinking = isWriting && !answer;
    const isMasked = !isWriting && mode === "interleaved";
    const fate = isMasked ? "the model will not see this again" : "the model will see this again";
    this.#reasoning.hidden = !reasoning;
    this.#reasoning.classList.toggle("masked", isMasked);
    this.#summary.textContent = isThinking ? "Thinking…" : isWriting ? "Reasoning" : `Reasoning: ${fate}`;
    if (this.#reasoningText.textContent !== reasoning) this.#reasoningText.textContent = reasoning;
    if (!this.#isFoldedByUser) this.#reasoning.open = isThinking || reasoning.length <= OPEN_REASONING_CHARS;
  }

  #openEditor() {
    const field = element("textarea", { value: this.#turn.question, ariaLabel: "Edited message" });
    const close = () => {
      this.closeEditor();
      this.#edit.focus();
    };
    const buttons = element(
      "div",
      { className: "row" },
      element("button", { className: "primary" }, "Send again"),
      element("button", { type: "button", onclick: close }, "Cancel"),
      element("span", { className: "quiet" }, "What is here now is kept as another version."),
    );
    const editor = element("form", { className: "editor" }, field, buttons);
    editor.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim()) this.#chat.resend(field.value, this.#turn);
    };
    editor.onkeydown = (event) => {
      if (event.key === "Escape") close();
    };
    submitOnEnter(field);
    this.#editor = editor;
    this.#edit.hidden = true;
    this.#questionRow.after(editor);
    field.focus();
  }
}

/** @param {import("./store.js").Report} report */
function costBar({ timings, thinking }) {
  const segments = [
    tokenSegment("cached", timings.cache_n),
    tokenSegment("computed", timings.prompt_n),
    tokenSegment("generated", timings.predicted_n),
  ];
  const wait = timings.prompt_ms < 1000 ? `${Math.ceil(timings.prompt_ms)} ms` : `${(timings.prompt_ms / 1000).toFixed(1)} s`;
  const facts = [thinking.mode, `first token in ${wait}`];
  if (timings.predicted_n > 1) {
    facts.push(`${((1000 * (timings.predicted_n - 1)) / timings.predicted_ms).toFixed(1)} tokens/s`);
  }
  return bar(segments, facts.join(" · "));
}

/** @param {Turn} turn */
function remarks({ state, error, report }) {
  const miss = report?.cache_miss;
  const notes = [ENDINGS[state], report?.thinking.note, miss && `Cache miss (${miss.cause.replace("_", " ")}): ${miss.detail}`];
  const shown = notes.flatMap((note) => (note ? [element("p", { className: "remark" }, note)] : []));
  if (error) shown.push(element("p", { className: "remark error", role: "alert" }, error));
  return shown;
}
