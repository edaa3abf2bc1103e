// The server's models, as its last status had them, and what each can do.

import * as api from "./api.js";
import { element, find } from "./dom.js";

/** @typedef {import("./store.js").Conversation} Conversation */

/** A model that has not been loaded yet may have all of it. */
const ALL_THINKING = { thinks: true, can_skip: true, has_modes: true };

/** @type {api.Status | undefined} */
let latest;

/**
 * Returns whether anything has changed that the controls show.
 * @param {api.Status} status
 */
export function remember(status) {
  const hasChanged = JSON.stringify(status.models) !== JSON.stringify(latest?.models);
  latest = status;
  return hasChanged;
}

/**
 * The model that would answer in a chat: its own if the server has that, or else the one that was loaded last.
 * @param {Conversation} conversation
 */
export function modelFor({ model }) {
  return latest?.models.find(({ id }) => id === model) ?? latest?.models.find(({ id }) => id === latest?.model);
}

/** @param {Conversation} conversation */
export function thinkingOf(conversation) {
  return modelFor(conversation)?.thinking ?? ALL_THINKING;
}

/** @param {Conversation} conversation */
export function seesImages(conversation) {
  return modelFor(conversation)?.sees_images ?? true;
}

export function hasSeveral() {
  return (latest?.models.length ?? 0) > 1;
}

/**
 * Merely opening a chat must not push another model out of memory. The last status may be from before a switch.
 * @param {Conversation} conversation
 */
export async function mayPrefill(conversation) {
  if (!hasSeveral()) return latest !== undefined;
  const { model, loading } = await api.status();
  return !loading && model === modelFor(conversation)?.id;
}

/** @param {Conversation} conversation */
export function showModel(conversation) {
  const model = modelFor(conversation);
  const name = find("model", HTMLElement);
  name.textContent = model?.id ?? "";
  name.hidden = hasSeveral();
  const choice = find("model-choice", HTMLSelectElement);
  const ids = latest?.models.map(({ id }) => id) ?? [];
  // New options would close a list that is open.
  if (ids.join() !== [...choice.options].map(({ value }) => value).join()) {
    choice.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  }
  choice.value = model?.id ?? "";
  choice.hidden = !hasSeveral();
  find("toy", HTMLElement).hidden = !model?.is_demo;
}
