// The message that is being written, and its files. Both are kept with their chat until they are sent.

import { attach, fileLabel } from "./attachments.js";
import { element, find, fitHeight, showNotice, smallButton, submitOnEnter } from "./dom.js";
import * as store from "./store.js";

const message = find("message", HTMLTextAreaElement);
const refused = find("refused-files", HTMLElement);

let chatId = "";
let seesImages = () => true;
/** @type {store.Attachment[]} */
let files = [];

/** @param {string} id */
export function showDraft(id) {
  chatId = id;
  message.value = store.draft(id, "text") ?? "";
  files = store.draft(id, "files") ?? [];
  fitHeight(message);
  showNotice(refused, "");
  showFiles();
}

/** Empties the composer, and returns what it held. */
export function take() {
  const taken = { question: message.value.trim() ? message.value : "", files };
  store.saveDraft(chatId, "text", undefined);
  store.saveDraft(chatId, "files", undefined);
  showDraft(chatId);
  return taken;
}

/**
 * Fills the composer with what `take` gave.
 * @param {ReturnType<typeof take>} taken
 */
export function putBack(taken) {
  store.saveDraft(chatId, "text", taken.question || undefined);
  setFiles(taken.files);
  showDraft(chatId);
}

export function isEmpty() {
  return !message.value.trim() && files.length === 0;
}

export function focus() {
  message.focus();
}

/** @param {store.Attachment[]} changed */
function setFiles(changed) {
  files = changed;
  store.saveDraft(chatId, "files", files.length > 0 ? files : undefined);
  showFiles();
}

function showFiles() {
  const items = files.map((file) => {
    const remove = smallButton("✕", () => {
      setFiles(files.filter((other) => other !== file));
      focus();
    });
    remove.ariaLabel = `Remove ${file.name}`;
    const thumbnail = file.image ? [element("img", { src: file.image, alt: "" })] : [];
    return element("li", {}, ...thumbnail, fileLabel(file), remove);
  });
  const list = find("attached", HTMLElement);
  list.replaceChildren(...items);
  list.hidden = files.length === 0;
}

/** @param {File[]} chosen */
async function add(chosen) {
  const id = chatId;
  const { added, refusals } = await attach(files, chosen, seesImages());
  if (id !== chatId) return;
  setFiles([...files, ...added]);
  showNotice(refused, refusals.join(" "));
}

/** @param {() => boolean} modelSeesImages */
export function connect(modelSeesImages) {
  seesImages = modelSeesImages;
  submitOnEnter(message);
  message.oninput = () => {
    store.saveDraft(chatId, "text", message.value || undefined);
    fitHeight(message);
  };
  const picker = find("attach-files", HTMLInputElement);
  find("attach", HTMLElement).onclick = () => picker.click();
  picker.onchange = () => {
    add([...(picker.files ?? [])]);
    picker.value = "";
  };
  message.onpaste = (event) => {
    const pasted = [...(event.clipboardData?.files ?? [])];
    // An office program puts a picture of the copied text beside that text.
    const isPictureOfText = event.clipboardData?.getData("text/plain") && pasted.every(({ type }) => type.startsWith("image/"));
    if (pasted.length === 0 || isPictureOfText) return;
    event.preventDefault();
    add(pasted);
  };
  connectDrop();
}

/** A file may be dropped anywhere, as the browser would otherwise leave the page to show it. */
function connectDrop() {
  const target = document.querySelector("main");
  for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      target?.classList.toggle("dropping", type === "dragover");
      if (type === "drop") add([...event.dataTransfer.files]);
    });
  }
}
