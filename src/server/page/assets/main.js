// Joins the page's controls to the open chat, the stored ones and the server.

import * as api from "./api.js";
import { connectTransfer, showList } from "./chat-list.js";
import * as chatSettings from "./chat-settings.js";
import { Chat } from "./chat.js";
import * as composer from "./composer.js";
import { element, find, hasSelection, showNotice } from "./dom.js";
import * as forgetting from "./forgetting.js";
import * as models from "./models.js";
import { clearStatus, showLoading, showStatus } from "./monitor.js";
import * as store from "./store.js";
import { download } from "./transfer.js";

const POLL_MS = 1000;
const DOUBLE_CLICK_MS = 500;
/** Within this many pixels of the end, the page follows a growing reply. */
const FOLLOW_PIXELS = 60;
const UNSAVED =
  "A chat is not saved, and would go with this tab: the browser's storage is full or off. Delete older chats to save it.";
const UNFORGOTTEN = "The server has not yet forgotten what was deleted here. This page will keep asking it to.";
/** The demo model takes the likeliest token unless it is told otherwise, and would always pick the same secret. */
const DEMO_TEMPERATURE = 0.7;
const MODE_HINTS = {
  interleaved: "Earlier reasoning is hidden from the model.",
  preserved: "The model sees all its earlier reasoning.",
};

const form = find("composer", HTMLFormElement);
const modes = /** @type {RadioNodeList} */ (form.elements.namedItem("thinking-mode"));
const think = find("think", HTMLInputElement);
const turns = find("turns", HTMLElement);
const scroller = find("scroller", HTMLElement);
const examples = [...find("examples", HTMLElement).querySelectorAll("button")];

/**
 * The mode of a new chat: the user's last choice, or else the server's.
 * @type {store.Mode | undefined}
 */
let defaultMode;
let isFollowing = true;
let isConnected = false;
let chat = chatInAddress();

function chatInAddress() {
  const conversation = store.load(location.hash.slice(1)) ?? newConversation();
  composer.showDraft(conversation.id);
  const container = element("div");
  turns.replaceChildren(container);
  return new Chat(conversation, container, chatChanged);
}

function newConversation() {
  const created = store.create(defaultMode ?? "interleaved");
  return { ...created, ...store.draft(created.id, "settings") };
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
  composer.focus();
}

/** @param {Chat} changed A chat that may have been left since its reply began. */
function chatChanged(changed) {
  if (chat.isDeleted) syncWithStorage();
  else if (changed === chat) history.replaceState(null, "", `#${chat.conversation.id}`);
  if (changed.isBusy) isFollowing = true;
  showControls();
  const isFocusFree = document.activeElement === document.body && !hasSelection(turns);
  if (isFocusFree && matchMedia("(pointer: fine)").matches) composer.focus();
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
  const thinking = models.thinkingOf(conversation);
  models.showModel(conversation);
  modes.value = conversation.mode;
  think.checked = conversation.thinks;
  find("mode", HTMLElement).hidden = !thinking.has_modes;
  find("think-label", HTMLElement).hidden = !thinking.can_skip;
  showNotice(find("mode-hint", HTMLElement), thinking.has_modes ? MODE_HINTS[conversation.mode] : "");
  showNotice(find("system-prompt", HTMLElement), conversation.system.trim() && `System prompt: ${conversation.system}`);
  showWelcome();
  find("send", HTMLElement).hidden = chat.isBusy;
  find("stop", HTMLElement).hidden = !chat.isBusy;
  showNotice(find("failure", HTMLElement), chat.failure);
  showNotice(find("storage", HTMLElement), store.unsaved().size > 0 ? UNSAVED : "");
  showList(conversation.id, { open: (id) => (id === chat.conversation.id ? showDrawer(undefined) : goTo(id)), remove });
}

/** The examples stay for as long as the chat has nothing else. */
function showWelcome() {
  const { conversation } = chat;
  const { thinks, has_modes } = models.thinkingOf(conversation);
  const asked = conversation.turns.map(({ question }) => question);
  const greeting = thinks ? "The model thinks before it answers" : "Ask the model anything";
  showNotice(find("welcome", HTMLElement), asked.length > 0 ? "" : greeting);
  const hasOnlyExamples = asked.every((question) => examples.some(({ textContent }) => textContent === question));
  find("examples", HTMLElement).hidden = !has_modes || !hasOnlyExamples || chat.isBusy;
  find("invitation", HTMLElement).hidden = asked.length > 0;
  for (const example of examples) example.hidden = asked.includes(example.textContent ?? "");
}

/** @param {string} id */
function remove(id) {
  forgetting.deleteChat(id);
  syncWithStorage();
}

/**
 * @param {string} question
 * @param {store.Attachment[]} files
 */
function send(question, files) {
  if (chat.isDeleted) syncWithStorage();
  // A new chat gets its own drafts with its first message.
  const unsent = composer.take();
  chat.ask(question, files);
  composer.putBack(unsent);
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
    if (models.remember(status)) showControls();
    chat.showProgress(status);
    if (!defaultMode && chat.conversation.turns.length === 0) {
      chat.conversation.mode = status.mode;
      showControls();
    }
    defaultMode ??= status.mode;
    if (!isConnected) {
      // Answers that were shown as plain text can now be rendered, and the server may have lost its cache.
      chat.update();
      chat.prefill();
    }
    isConnected = true;
    showNotice(connection, "");
  } catch (error) {
    const isStarting = error instanceof api.StartingError;
    isConnected = false;
    clearStatus();
    showLoading(isStarting ? "the model" : undefined, isStarting ? error.progress : null);
    showNotice(connection, isStarting ? "" : api.errorMessage(error));
  }
  forgetting.askAgain().then(() => showNotice(find("unforgotten", HTMLElement), forgetting.isBehind() ? UNFORGOTTEN : ""));
}

function connectComposer() {
  composer.connect(() => models.seesImages(chat.conversation));
  form.onsubmit = (event) => {
    event.preventDefault();
    if (chat.isBusy || composer.isEmpty()) return;
    const { question, files } = composer.take();
    send(question, files);
  };
  // Stop takes the place of Send, and so gets the second half of a double click. Firefox counts that as a first click.
  let sendClicked = -Infinity;
  find("send", HTMLElement).onclick = ({ timeStamp }) => void (sendClicked = timeStamp);
  find("stop", HTMLElement).onclick = ({ timeStamp }) => timeStamp - sendClicked > DOUBLE_CLICK_MS && chat.stop();
  think.onchange = find("mode", HTMLElement).onchange = () => {
    defaultMode = /** @type {store.Mode} */ (modes.value);
    chat.set({ mode: defaultMode, thinks: think.checked });
    chat.prefill();
    showControls();
  };
  for (const example of examples) {
    example.onclick = () => {
      const { conversation } = chat;
      if (models.modelFor(conversation)?.is_demo) chat.set({ sampling: { temperature: DEMO_TEMPERATURE, ...conversation.sampling } });
      send(example.textContent ?? "", []);
    };
  }
}

function connectChatSettings() {
  const choice = find("model-choice", HTMLSelectElement);
  choice.onchange = () => {
    chat.set({ model: choice.value });
    chat.prefill();
    showControls();
  };
  find("show-settings", HTMLElement).onclick = () => chatSettings.open(chat, showControls);
  find("export", HTMLElement).onclick = () => download([chat.conversation]);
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
    if (event.key !== "Escape" || chatSettings.isOpen()) return;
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
    if (key && store.isDraft(key)) return;
    // Only a chat's deletion removes its keys. What this tab has written since must go too.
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
  const follow = () => isFollowing && !hasSelection(turns) && scroller.scrollTo(0, scroller.scrollHeight);
  new ResizeObserver(follow).observe(find("content", HTMLElement));
}

connectComposer();
connectChatSettings();
connectSettings();
connectTransfer(showControls);
connectWindow();
showControls();
(async () => {
  for (;;) {
    if (!document.hidden) await poll();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
})();
