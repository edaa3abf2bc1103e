// The dialog with a chat's system prompt and sampling. A change counts at once, so no way of closing it loses one.

import { find } from "./dom.js";
import { thinkingOf } from "./models.js";

const dialog = find("settings", HTMLDialogElement);
const system = find("system", HTMLTextAreaElement);
const numbers = [...find("sampling", HTMLElement).querySelectorAll("input")];

/** The fields of a request that a chat may set. */
export const SAMPLING_FIELDS = numbers.map(({ name }) => name);

export function isOpen() {
  return dialog.open;
}

/**
 * @param {import("./chat.js").Chat} chat
 * @param {() => void} onChange
 */
export function open(chat, onChange) {
  const { conversation } = chat;
  system.value = conversation.system;
  for (const field of numbers) field.value = String(conversation.sampling[field.name] ?? "");
  find("budget", HTMLElement).hidden = !thinkingOf(conversation).thinks;
  find("export", HTMLElement).hidden = conversation.turns.length === 0;
  dialog.oninput = () => {
    const given = numbers.filter((field) => field.value && field.validity.valid);
    const sampling = Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
    chat.set({ system: system.value, sampling });
    onChange();
  };
  dialog.onclose = () => chat.conversation.system !== conversation.system && chat.prefill();
  dialog.showModal();
}
