// Joins the page's controls to the open chat, the stored ones and the server.

import * as api from "./api.js";
import { Branches } from "./branches.js";
import { Chat } from "./chat.js";
import { element, find, showNotice, smallButton, submitOnEnter } from "./dom.js";
import * as forgetting from "./forgetting.js";
import { clearStatus, showStatus } from "./monitor.js";
import * as store from "./store.js";

const POLL_MS = 1000;
/** Within this many pixels of the end, the page follows a growing reply. */
const FOLLOW_PIXELS = 60;
const UNSAVED =
  "A chat is not saved, and would go with this tab: the browser's storage is full or off. Delete older chats to save it.";
const UNFORGOTTEN = "The server has not yet forgotten a deleted chat. This page will keep asking it to.";
const UNSALTED = "It began under an earlier release, and what it sent then stays in the server's cache until that is evicted.";
const MODE_HINTS = {
  interleaved: "Earlier reasoning is hidden from the model.",
  preserved: "The model sees all its earlier reasoning.",
};

const composer = find("composer", HTMLFormElement);
const modes = /** @type {RadioNodeList} */ (composer.elements.namedItem("thinking-mode"));
const message = find("message", HTMLTextAreaElement);
const think = find("think", HTMLInputElement);
const turns = find("turns", HTMLElement);
const scroller = find("scroller", HTMLElement);

/**
 * The mode of a new chat: the user's last choice, or else the server's.
 * @type {store.Mode | undefined}
 */
let defaultMode;
let isFollowing = true;
let chat = chatInAddress();

function chatInAddress() {
  const conversation = store.load(location.hash.slice(1)) ?? store.create(defaultMode ?? "interleaved");
  const container = element("div");
  turns.replaceChildren(container);
  return new Chat(conversation, container, chatChanged);
}

function openChat() {
  chat.stop();
  chat = chatInAddress();
  chat.prefill();
  isFollowing = true;
  showControls();
}

/** @param {string} id */
function goTo(id) {
  history.pushState(null, "", `#${id}`);
  openChat();
  showDrawer(undefined);
  message.focus();
}

/** @param {Chat} changed A chat that may have been left since its reply began. */
function chatChanged(changed) {
  if (changed === chat) history.replaceState(null, "", `#${chat.conversation.id}`);
  if (changed.isBusy) isFollowing = true;
  showControls();
  if (document.activeElement === document.body && matchMedia("(pointer: fine)").matches) message.focus();
}

/** Shows what storage has after a chat has been changed or deleted, in this tab or another. */
function syncWithStorage() {
  store.retry();
  if (chat.isDeleted) {
    // This tab may have saved a turn, or sent a request, before it heard.
    forgetting.deleteChat(chat.conversation.id);
    history.replaceState(null, "", "#");
    openChat();
  } else {
    chat.update();
    showControls();
  }
}

function showControls() {
  const { conversation } = chat;
  modes.value = conversation.mode;
  think.checked = conversation.thinks;
  find("mode-hint", HTMLElement).textContent = MODE_HINTS[conversation.mode];
  find("welcome", HTMLElement).hidden = conversation.turns.length > 0;
  find("send", HTMLElement).hidden = chat.isBusy;
  find("stop", HTMLElement).hidden = !chat.isBusy;
  showNotice(find("failure", HTMLElement), chat.failure);
  showNotice(find("storage", HTMLElement), store.unsaved().size > 0 ? UNSAVED : "");
  showList();
}

function showList() {
  const list = find("chat-list", HTMLElement);
  const items = store.list().map(listItem);
  const isSame = items.length === list.children.length && items.every((item, index) => item.isEqualNode(list.children[index]));
  // Another tab saves every second while it gets a reply, and a new list would lose a click or the focus.
  if (!isSame) list.replaceChildren(...items);
}

/** @param {store.Conversation} conversation */
function listItem({ id, turns, shown }) {
  const title = new Branches(turns).through(shown)[0].question.slice(0, 80);
  const isOpen = id === chat.conversation.id;
  const open = element("button", { className: "title", title, ariaCurrent: isOpen ? "true" : null }, title);
  open.onclick = () => (isOpen ? showDrawer(undefined) : goTo(id));
  const remove = smallButton("✕", () => {
    if (!confirm(`Delete “${title}”? ${store.isSalted(id) ? "The server forgets it too." : UNSALTED}`)) return;
    forgetting.deleteChat(id);
    if (isOpen) goTo("");
    syncWithStorage();
  });
  remove.ariaLabel = `Delete ${title}`;
  const item = element("li", {}, open, remove);
  item.dataset.chat = id;
  return item;
}

/** @param {string | undefined} name */
function showDrawer(name) {
  if (name) document.body.dataset.drawer = name;
  else delete document.body.dataset.drawer;
  for (const drawer of ["chats", "server"]) find(`show-${drawer}`, HTMLElement).ariaExpanded = String(drawer === name);
}

async function poll() {
  const connection = find("connection", HTMLElement);
  try {
    const status = await api.status();
    showStatus(status);
    chat.showProgress(status);
    if (!defaultMode && chat.conversation.turns.length === 0) {
      chat.conversation.mode = status.mode;
      showControls();
    }
    defaultMode ??= status.mode;
    if (!connection.hidden) {
      // Answers that were shown as plain text can now be rendered, and the server may have lost its cache.
      chat.update();
      chat.prefill();
    }
    showNotice(connection, "");
  } catch (error) {
    clearStatus();
    showNotice(connection, api.errorMessage(error));
  }
  forgetting.askAgain().then(() => showNotice(find("unforgotten", HTMLElement), forgetting.isBehind() ? UNFORGOTTEN : ""));
}

function connectComposer() {
  composer.onsubmit = (event) => {
    event.preventDefault();
    if (chat.isBusy || !message.value.trim()) return;
    if (chat.isDeleted) syncWithStorage();
    chat.ask(message.value);
    message.value = "";
  };
  submitOnEnter(message);
  find("stop", HTMLElement).onclick = () => chat.stop();
  think.onchange = find("mode", HTMLElement).onchange = () => {
    defaultMode = /** @type {store.Mode} */ (modes.value);
    chat.set({ mode: defaultMode, thinks: think.checked });
    chat.prefill();
    showControls();
  };
  for (const example of document.querySelectorAll("button.example")) {
    example.addEventListener("click", () => chat.ask(example.textContent ?? ""));
  }
}

function connectSettings() {
  const key = find("key", HTMLInputElement);
  key.value = store.setting("key");
  key.oninput = () => store.setSetting("key", key.value);
  key.onchange = poll;

  const theme = find("theme", HTMLSelectElement);
  document.documentElement.dataset.theme = theme.value = store.setting("theme") || "system";
  theme.onchange = () => {
    document.documentElement.dataset.theme = theme.value;
    store.setSetting("theme", theme.value);
  };
}

function connectWindow() {
  find("new-chat", HTMLElement).onclick = () => goTo("");
  for (const drawer of ["chats", "server"]) {
    find(`show-${drawer}`, HTMLElement).onclick = () => showDrawer(document.body.dataset.drawer === drawer ? undefined : drawer);
  }
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    if (document.body.dataset.drawer) showDrawer(undefined);
    else chat.stop();
  });
  addEventListener("hashchange", openChat);
  addEventListener("beforeunload", (event) => {
    // A reply that is not stopped here would count as a lost connection.
    chat.stop();
    store.retry();
    if (store.unsaved().size > 0) event.preventDefault();
  });
  addEventListener("pagehide", () => chat.saveReply());
  addEventListener("pageshow", syncWithStorage);
  addEventListener("storage", ({ key, newValue }) => {
    // Only a chat's deletion removes keys. What this tab has written since must go too.
    const deleted = key && newValue === null && store.chatOf(key);
    if (deleted) store.remove(deleted);
    syncWithStorage();
  });

  let lastTop = 0;
  scroller.onscroll = () => {
    const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
    if (isNearEnd || scroller.scrollTop < lastTop) isFollowing = isNearEnd;
    lastTop = scroller.scrollTop;
  };
  new ResizeObserver(() => isFollowing && scroller.scrollTo(0, scroller.scrollHeight)).observe(turns);
}

connectComposer();
connectSettings();
connectWindow();
showControls();
chat.prefill();
(async () => {
  for (;;) {
    if (!document.hidden) await poll();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
})();
