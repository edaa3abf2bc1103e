// An answer on the page. The server renders and sanitises its Markdown; without the server it is plain text.

import { markdown } from "./api.js";
import { copyButton, element, hasSelection, patchChildren } from "./dom.js";

/** Each rendering is of the whole text, so a longer one is rendered less often. */
const PAUSE_MS = 60;
const PAUSE_MS_PER_CHAR = 0.01;
const NAMES_A_LANGUAGE = /(```|~~~) *\w/;

export class AnswerView {
  root = element("div", { className: "answer plain" });
  #wanted = { text: "", highlight: false };
  #rendered = this.#wanted;
  #isRendering = false;

  /**
   * @param {string} text
   * @param {boolean} isWhole Code is coloured only then.
   */
  async show(text, isWhole) {
    const highlight = isWhole && NAMES_A_LANGUAGE.test(text);
    if (text !== this.#wanted.text || highlight !== this.#wanted.highlight) this.#wanted = { text, highlight };
    if (this.root.classList.contains("plain")) this.#display(null);
    if (this.#isRendering) return;
    this.#isRendering = true;
    try {
      while (this.#rendered !== this.#wanted) await this.#renderOnce();
    } catch {
      this.#display(null);
    } finally {
      this.#isRendering = false;
    }
  }

  async #renderOnce() {
    const asked = this.#wanted;
    const pause = () => new Promise((resume) => setTimeout(resume, PAUSE_MS + PAUSE_MS_PER_CHAR * asked.text.length));
    this.#display(await markdown(asked.text, false));
    if (asked.highlight) {
      const coloured = await markdown(asked.text, true);
      // The colours split the code's text, which would end a selection in it.
      while (hasSelection(this.root) && asked === this.#wanted) await pause();
      if (coloured !== null) this.#display(coloured);
    }
    this.#rendered = asked;
    await pause();
  }

  /** @param {string | null} html */
  #display(html) {
    this.root.classList.toggle("plain", html === null);
    patchChildren(this.root, html === null ? [new Text(this.#wanted.text)] : parse(html));
  }
}

/** @param {string} html */
function parse(html) {
  const parsed = element("div", { innerHTML: html });
  for (const code of parsed.querySelectorAll("pre")) {
    const copy = copyButton((button) => button.nextElementSibling?.textContent ?? "");
    const listing = element("div", { className: "listing", dir: "ltr" }, copy);
    code.replaceWith(listing);
    listing.append(code);
  }
  for (const paragraph of parsed.querySelectorAll("p")) {
    if (hasColumns(paragraph.textContent ?? "")) paragraph.className = "columns";
  }
  for (const block of parsed.querySelectorAll(":scope > :not(.listing)")) block.setAttribute("dir", "auto");
  return [...parsed.childNodes];
}

/**
 * Whether most lines were aligned with spaces. Two spaces after a sentence do not count.
 * @param {string} text
 */
function hasColumns(text) {
  const lines = text.split("\n");
  const aligned = lines.filter((line) => /[^\s.!?] {2,}\S|\S {3,}\S|\S\t+\S/.test(line));
  return aligned.length >= 2 && 2 * aligned.length > lines.length;
}
