// The user's side of a turn: the message, its files, and the field in which it is edited.

import { fileLabel } from "./attachments.js";
import { element, fitHeight, smallButton, submitOnEnter } from "./dom.js";

/**
 * @typedef {object} QuestionActions
 * @property {(question: string) => void} resend
 * @property {() => void} remove
 * @property {() => string | undefined} draft An edit that has not been sent.
 * @property {(text: string | undefined) => void} saveDraft
 */

/** A longer message is folded. */
const OPEN_CHARS = 700;
const OPEN_LINES = 10;

export class QuestionView {
  root = element("div", { className: "asked" });
  #turn;
  #actions;
  /** @type {HTMLFormElement | undefined} */
  #editor;
  #edit = smallButton("Edit", () => this.#openEditor(this.#turn.question).focus());
  #remove = smallButton("Delete", () => this.#actions.remove());

  /**
   * @param {import("./store.js").Turn} turn
   * @param {QuestionActions} actions
   */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.#remove.title = "Delete this message and its answer";
    const text = element("p", { className: "question", hidden: !turn.question }, turn.question);
    const isLong = turn.question.length > OPEN_CHARS || turn.question.split("\n").length > OPEN_LINES;
    const buttons = element("div", {}, ...(isLong ? [foldButton(text)] : []), this.#edit, this.#remove);
    this.root.append(...(turn.files ?? []).map(fileView), text, buttons);
    const draft = actions.draft();
    if (draft !== undefined) this.#openEditor(draft);
  }

  /** @param {boolean} isBusy */
  update(isBusy) {
    this.#edit.disabled = isBusy;
    this.#remove.disabled = isBusy;
  }

  closeEditor() {
    this.#editor?.remove();
    this.#editor = undefined;
    this.#edit.hidden = false;
    this.#actions.saveDraft(undefined);
  }

  /** @param {string} value */
  #openEditor(value) {
    const field = element("textarea", { value, dir: "auto", ariaLabel: "Edited message" });
    const close = () => {
      const isChanged = field.value !== this.#turn.question;
      if (isChanged && !confirm("Discard this edit?")) return;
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
      if (field.value.trim() || this.#turn.files) this.#actions.resend(field.value);
    };
    editor.onkeydown = (event) => {
      if (event.key !== "Escape") return;
      // The window would stop the reply too.
      event.stopPropagation();
      close();
    };
    field.oninput = () => {
      this.#actions.saveDraft(field.value);
      fitHeight(field);
    };
    submitOnEnter(field);
    this.#editor = editor;
    this.#edit.hidden = true;
    this.root.append(editor);
    requestAnimationFrame(() => fitHeight(field));
    return field;
  }
}

/** @param {HTMLElement} text */
function foldButton(text) {
  const toggle = () => {
    const isFolded = text.classList.toggle("folded");
    button.textContent = isFolded ? "Show all" : "Show less";
    button.ariaExpanded = String(!isFolded);
  };
  const button = smallButton("", toggle);
  toggle();
  return button;
}

/** @param {import("./store.js").Attachment} file */
function fileView(file) {
  if (file.image) return element("img", { className: "picture", src: file.image, alt: file.name });
  return element("details", { className: "file" }, element("summary", {}, fileLabel(file)), element("pre", {}, file.text));
}
