// Builds elements. Text goes in as text, never as markup.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @param {string} label
 * @param {() => void} onclick
 */
export function smallButton(label, onclick) {
  return element("button", { className: "small", type: "button", onclick }, label);
}

/** @param {(button: HTMLElement) => string} text */
export function copyButton(text) {
  const button = smallButton("Copy", async () => {
    await copy(text(button));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

/**
 * A page that came over plain HTTP from another machine has no `navigator.clipboard`.
 * @param {string} text
 */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const focused = document.activeElement;
  const field = document.body.appendChild(element("textarea", { className: "offscreen", value: text, readOnly: true }));
  field.select();
  document.execCommand("copy");
  field.remove();
  if (focused instanceof HTMLElement) focused.focus();
}

/**
 * Whether the user has selected text inside an element.
 * @param {Node} node
 */
export function hasSelection(node) {
  const selection = getSelection();
  return !!selection && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

/**
 * Gives `parent` children like these. What is there already stays, and with it a selection or a click in progress.
 * @param {Node} parent
 * @param {Node[]} wanted
 */
export function patchChildren(parent, wanted) {
  const old = [...parent.childNodes];
  for (const surplus of old.slice(wanted.length)) surplus.remove();
  for (const [index, node] of wanted.entries()) {
    const current = old[index];
    if (!current) parent.appendChild(node);
    else if (current instanceof Text && node instanceof Text) patchText(current, node.data);
    else if (!current.cloneNode().isEqualNode(node.cloneNode())) current.replaceWith(node);
    else if (!(current instanceof HTMLButtonElement || current.isEqualNode(node))) patchChildren(current, [...node.childNodes]);
  }
}

/**
 * @param {Text} node
 * @param {string} text
 */
function patchText(node, text) {
  const old = node.data;
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same++;
  if (text !== old) node.replaceData(same, old.length - same, text.slice(same));
}

/**
 * Makes a field as high as its text, up to what the style allows.
 * @param {HTMLTextAreaElement} field
 */
export function fitHeight(field) {
  field.style.height = "";
  if (field.scrollHeight > field.clientHeight) field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
}

/**
 * Shows a notice, or hides it if the text is empty.
 * @param {HTMLElement} notice
 * @param {string} text
 */
export function showNotice(notice, text) {
  if (notice.textContent !== text) notice.textContent = text;
  notice.hidden = !text;
}

/**
 * Enter sends and Shift+Enter starts a line. A touch keyboard has no Shift+Enter, so there Enter starts one.
 * @param {HTMLTextAreaElement} field
 */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    const startsLine = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || startsLine) return;
    event.preventDefault();
    field.form?.requestSubmit();
  });
}

/** @typedef {{colour: "cached" | "computed" | "generated" | "rest", amount: number, label: string}} Segment */

/**
 * @param {Segment["colour"]} colour
 * @param {number} amount
 * @param {string} words
 * @returns {Segment}
 */
export function tokenSegment(colour, amount, words = colour) {
  return { colour, amount, label: `${amount.toLocaleString("en")} ${words}` };
}

/**
 * A bar of segments, with a legend that says the same in words.
 * @param {Segment[]} segments
 * @param {string[]} facts
 */
export function bar(segments, ...facts) {
  const drawn = element("div", { className: "bar", ariaHidden: "true" });
  for (const { colour, amount } of segments.filter((segment) => segment.amount > 0)) {
    const part = drawn.appendChild(element("span", { className: colour }));
    part.style.flexGrow = String(amount);
  }
  const keys = segments.map(({ colour, label }) => element("span", { className: colour }, label));
  const notes = facts.map((fact) => element("span", {}, fact));
  return element("div", {}, drawn, element("div", { className: "legend quiet" }, ...keys, ...notes));
}
