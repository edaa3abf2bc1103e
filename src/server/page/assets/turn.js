// One turn on the page: the question, the reasoning, the answer and what it cost.

import { bar, copyButton, element, smallButton, submitOnEnter, tokens } from "./dom.js";
import { Answer } from "./markdown.js";
import { progressBar } from "./monitor.js";

/**
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {{mode: import("./store.js").Mode, isLast: boolean, isBusy: boolean}} Setting
 */

/** Longer reasoning folds away once the answer starts. */
const OPEN_REASONING_LETTERS = 300;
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
  #resend;
  #asked = element("div", { className: "asked" });
  #edit = smallButton("Edit", () => this.#openEditor());
  #summary = element("summary");
  #thought = element("p");
  #reasoning = element("details", { className: "reasoning" }, this.#summary, this.#thought);
  #isFoldedByUser = false;
  #answer = new Answer();
  #costs = element("div", { className: "costs" });
  #remarks = element("div");
  #actions = element("div", { className: "actions" });
  #copy = copyButton(() => this.#turn.answer);
  #again;

  /**
   * @param {Turn} turn
   * @param {(question: string) => void} resend Replaces this turn and those after it.
   */
  constructor(turn, resend) {
    this.#turn = turn;
    this.#resend = resend;
    this.#again = smallButton("Regenerate", () => resend(turn.question));
    this.#summary.onclick = () => (this.#isFoldedByUser = true);
    this.#asked.append(this.#edit, element("p", { className: "question" }, turn.question));
    this.#actions.append(this.#copy, this.#again);
    this.root.append(this.#asked, this.#reasoning, this.#answer.root, this.#costs, this.#remarks, this.#actions);
  }

  /** @param {Setting} setting */
  update({ mode, isLast, isBusy }) {
    const turn = this.#turn;
    const isWriting = turn.state === "writing";
    this.root.ariaBusy = String(isWriting);
    this.root.dataset.state = turn.state;
    this.#showReasoning(mode);
    this.#answer.show(turn.answer);
    this.#edit.disabled = isBusy;
    this.#actions.hidden = isWriting;
    this.#copy.disabled = !turn.answer;
    this.#again.hidden = !isLast;
    this.#again.textContent = turn.state === "failed" ? "Try again" : "Regenerate";
    if (isWriting) return;
    this.#costs.replaceChildren(...(turn.report ? [costBar(turn.report)] : []));
    this.#remarks.replaceChildren(...remarks(turn));
  }

  /** @param {import("./api.js").OpenRequest} request */
  showProgress(request) {
    this.#costs.replaceChildren(progressBar(request));
  }

  /** @param {Setting["mode"]} mode */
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
    if (this.#thought.textContent !== reasoning) this.#thought.textContent = reasoning;
    if (!this.#isFoldedByUser) this.#reasoning.open = isThinking || reasoning.length <= OPEN_REASONING_LETTERS;
  }

  #openEditor() {
    const field = element("textarea", { value: this.#turn.question, ariaLabel: "Edited message" });
    const close = () => {
      editor.replaceWith(this.#asked);
      this.#edit.focus();
    };
    const buttons = element(
      "div",
      { className: "row" },
      element("button", { className: "primary" }, "Send again"),
      element("button", { type: "button", onclick: close }, "Cancel"),
      element("span", { className: "quiet" }, "This replaces the reply, and all that follows it."),
    );
    const editor = element("form", { className: "editor" }, field, buttons);
    editor.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim()) this.#resend(field.value);
    };
    editor.onkeydown = (event) => {
      if (event.key === "Escape") close();
    };
    submitOnEnter(field);
    this.#asked.replaceWith(editor);
    field.focus();
  }
}

/** @param {import("./store.js").Report} report */
function costBar({ timings, thinking }) {
  const shares = [
    tokens("cached", timings.cache_n),
    tokens("computed", timings.prompt_n),
    tokens("generated", timings.predicted_n),
  ];
  const wait = timings.prompt_ms < 1000 ? `${Math.ceil(timings.prompt_ms)} ms` : `${(timings.prompt_ms / 1000).toFixed(1)} s`;
  const facts = [thinking.mode, `first token in ${wait}`];
  if (timings.predicted_n > 1) {
    facts.push(`${((1000 * (timings.predicted_n - 1)) / timings.predicted_ms).toFixed(1)} tokens/s`);
  }
  return bar(shares, facts.join(" · "));
}

/** @param {Turn} turn */
function remarks({ state, error, report }) {
  const miss = report?.cache_miss;
  const notes = [ENDINGS[state], report?.thinking.note, miss && `Cache miss (${miss.cause.replace("_", " ")}): ${miss.detail}`];
  const shown = notes.flatMap((note) => (note ? [element("p", { className: "remark" }, note)] : []));
  if (error) shown.push(element("p", { className: "remark error", role: "alert" }, error));
  return shown;
}
