// The list of stored chats, with their import and export.

import { UserError } from "./api.js";
import { Branches } from "./branches.js";
import { element, find, showNotice, smallButton } from "./dom.js";
import * as store from "./store.js";
import { download, importFile } from "./transfer.js";

/** @typedef {{open: (id: string) => void, remove: (id: string) => void}} ListActions */

const UNSALTED = "It began under an earlier release, and what it sent then stays in the server's cache until that is evicted.";

const list = find("chat-list", HTMLElement);

/**
 * @param {string} openId
 * @param {ListActions} actions
 */
export function showList(openId, actions) {
  const items = store.list().map((chat) => listItem(chat, chat.id === openId, actions));
  const isSame = items.length === list.children.length && items.every((item, index) => item.isEqualNode(list.children[index]));
  // Another tab saves every second while it gets a reply, and a new list would lose a click or the focus.
  if (!isSame) list.replaceChildren(...items);
  find("export-all", HTMLElement).hidden = items.length === 0;
}

/**
 * What a user is told before something of this chat is deleted.
 * @param {string} id
 */
export function fateOnServer(id) {
  return store.isSalted(id) ? "The server forgets it too." : UNSALTED;
}

/**
 * @param {store.Conversation} conversation
 * @param {boolean} isOpen
 * @param {ListActions} actions
 */
function listItem({ id, turns, shown, system }, isOpen, actions) {
  const first = new Branches(turns).through(shown).at(0);
  const title = (first?.question || first?.files?.[0]?.name || system).slice(0, 80);
  const open = element("button", { className: "title", title, dir: "auto", ariaCurrent: isOpen ? "true" : null }, title);
  open.onclick = () => actions.open(id);
  const remove = smallButton("✕", () => {
    if (!confirm(`Delete “${title}”? ${fateOnServer(id)}`)) return;
    const position = [...list.children].indexOf(item);
    actions.remove(id);
    const neighbour = list.children[position] ?? list.lastElementChild;
    (neighbour?.querySelector("button") ?? find("new-chat", HTMLElement)).focus();
  });
  remove.ariaLabel = `Delete ${title}`;
  const item = element("li", {}, open, remove);
  item.dataset.chat = id;
  return item;
}

/** @param {() => void} onImport */
export function connectTransfer(onImport) {
  find("export-all", HTMLElement).onclick = () => download(store.list());
  const picker = find("import-files", HTMLInputElement);
  find("import", HTMLElement).onclick = () => picker.click();
  picker.onchange = async () => {
    const outcomes = [];
    for (const file of [...(picker.files ?? [])]) {
      const explain = (/** @type {unknown} */ error) => (error instanceof UserError ? error.message : "It cannot be read.");
      outcomes.push(`${file.name}: ${await importFile(file).catch(explain)}`);
    }
    picker.value = "";
    showNotice(find("transfer", HTMLElement), outcomes.join(" "));
    onImport();
  };
}
