// An answer on the page. The server renders and sanitises its Markdown; without the server it is plain text.

import { markdown } from "./api.js";
import { copyButton, element } from "./dom.js";

/** Each rendering is of the whole text, so a longer one is rendered less often. */
const PAUSE_MS = 60;
const PAUSE_MS_PER_CHAR = 0.01;

export class AnswerView {
  root = element("div", { className: "answer plain" });
  #wanted = "";
  #rendered = "";
  #isRendering = false;

  /** @param {string} text */
  async show(text) {
    this.#wanted = text;
    if (this.root.classList.contains("plain")) this.root.textContent = text;
    if (this.#isRendering) return;
    this.#isRendering = true;
    try {
      while (this.#rendered !== this.#wanted) {
        const asked = this.#wanted;
        this.#display(await markdown(asked));
        this.#rendered = asked;
        await new Promise((resume) => setTimeout(resume, PAUSE_MS + PAUSE_MS_PER_CHAR * asked.length));
      }
    } catch {
      this.#display(null);
    } finally {
      this.#isRendering = false;
    }
  }

  /** @param {string | null} html */
  #display(html) {
    this.root.classList.toggle("plain", html === null);
    if (html === null) {
      this.root.textContent = this.#wanted;
      return;
    }
    this.root.innerHTML = html;
    for (const code of this.root.querySelectorAll("pre")) {
      const copy = copyButton(() => code.textContent ?? "");
      const listing = element("div", { className: "listing" }, copy);
      code.replaceWith(listing);
      listing.append(code);
    }
  }
}
