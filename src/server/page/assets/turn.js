// One turn on the page: the question, the reasoning, the answer and what it cost.

import { bar, copyButton, element, hasSelection, patchChildren, smallButton, tokenSegment } from "./dom.js";
import { AnswerView } from "./markdown.js";
import { isLeftOut } from "./messages.js";
import { hasSeveral } from "./models.js";
import { progressBar } from "./monitor.js";
import { QuestionView } from "./question.js";

/**
 * @typedef {import("./store.js").Turn} Turn
 * @typedef {{mode: import("./store.js").Mode, isLast: boolean, isBusy: boolean, versions: Turn[]}} TurnContext
 *
 * @typedef {import("./question.js").QuestionActions & {show: (id: string) => void}} TurnActions `show` shows another version.
 */

/** Longer reasoning folds away once the answer starts. */
const OPEN_REASONING_CHARS = 300;
const LEFT_OUT = "The model will not see this message unless you send it again.";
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
  question;
  #summary = element("summary");
  #reasoningText = element("p");
  #reasoning = element("details", { className: "reasoning" }, this.#summary, this.#reasoningText);
  #isFoldedByUser = false;
  #awaitsFrame = false;
  #answer = new AnswerView();
  #costs = element("div", { className: "costs" });
  #remarks = element("div");
  #actions = element("div", { className: "actions" });
  #copy = copyButton(() => this.#turn.answer);
  #regenerate = smallButton("Regenerate", () => this.#chat.resend(this.#turn.question));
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
    this.question = new QuestionView(turn, chat);
    this.#actions.append(this.#versions, this.#copy, this.#regenerate);
    this.root.append(this.question.root, this.#reasoning, this.#answer.root, this.#costs, this.#remarks, this.#actions);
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
    this.#showText();
    this.#versions.hidden = versions.length < 2 || isBusy;
    this.#position.textContent = `${versions.indexOf(turn) + 1} of ${versions.length}`;
    this.#earlier.disabled = turn === versions[0];
    this.#later.disabled = turn === versions.at(-1);
    this.question.update(isBusy);
    this.#regenerate.hidden = !isLast || isWriting;
    this.#regenerate.textContent = turn.state === "failed" ? "Try again" : "Regenerate";
    if (isWriting) return;
    this.#costs.replaceChildren(...(turn.report ? [costBar(turn.report, turn.model)] : []));
    this.#remarks.replaceChildren(...remarks(turn));
  }

  /** Showing text lays the page out, which a fast model's every token cannot wait for. */
  showTextSoon() {
    if (this.#awaitsFrame) return;
    this.#awaitsFrame = true;
    requestAnimationFrame(() => {
      this.#awaitsFrame = false;
      this.#showText();
    });
  }

  #showText() {
    this.#showReasoning(this.#context?.mode);
    this.#answer.show(this.#turn.answer, this.#turn.state !== "writing");
    this.#copy.disabled = !this.#turn.answer;
  }

  focusVersions() {
    (this.#earlier.disabled ? this.#later : this.#earlier).focus();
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
    patchChildren(this.#reasoningText, [new Text(reasoning)]);
    if (this.#isFoldedByUser || hasSelection(this.#reasoningText)) return;
    this.#reasoning.open = isThinking || reasoning.length <= OPEN_REASONING_CHARS;
  }
}

/**
 * @param {import("./store.js").Report} report
 * @param {string | undefined} model
 */
function costBar({ timings, thinking }, model) {
  const segments = [
    tokenSegment("cached", timings.cache_n),
    tokenSegment("computed", timings.prompt_n),
    tokenSegment("generated", timings.predicted_n),
  ];
  const wait = timings.prompt_ms < 1000 ? `${Math.ceil(timings.prompt_ms)} ms` : `${(timings.prompt_ms / 1000).toFixed(1)} s`;
  const facts = [...(model && hasSeveral() ? [model] : []), thinking.mode, `first token in ${wait}`];
  if (timings.predicted_n > 1) {
    facts.push(`${((1000 * (timings.predicted_n - 1)) / timings.predicted_ms).toFixed(1)} tokens/s`);
  }
  return bar(segments, facts.join(" · "));
}

/** @param {Turn} turn */
function remarks(turn) {
  const { state, error, report } = turn;
  const miss = report?.cache_miss;
  const notes = [ENDINGS[state], report?.thinking.note, miss && `Cache miss (${miss.cause.replace("_", " ")}): ${miss.detail}`];
  const shown = notes.flatMap((note) => (note ? [element("p", { className: "remark" }, note)] : []));
  if (error) shown.push(element("p", { className: "remark error", role: "alert" }, error));
  if (isLeftOut(turn)) shown.push(element("p", { className: "remark" }, LEFT_OUT));
  return shown;
}
