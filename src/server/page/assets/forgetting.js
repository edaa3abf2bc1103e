// Has the server forget the chats and messages that were deleted here.
//
// Invariant: a deleted chat's id stays in storage until the server has confirmed, so any tab can ask again later.

import * as api from "./api.js";
import * as store from "./store.js";

/** A request that was sent just before the deletion may reach the server after it, so the page asks again this late. */
const SETTLE_MS = 1000;
const RETRY_MS = 3000;

let isAsking = false;
/** When the server last failed to forget, by `performance.now`. */
let failedAt = -Infinity;

/** @param {string} id */
export function deleteChat(id) {
  forgetChat(id);
  store.remove(id);
}

/**
 * The server cannot forget one message alone, so it forgets the chat, and computes the rest again when it is next used.
 * @param {string} id
 */
export function forgetChat(id) {
  store.markDeleted(id);
  // `askAgain` repeats this request, whether or not it succeeds.
  api.forget(store.salt(id)).catch(() => (failedAt = performance.now()));
}

export async function askAgain() {
  if (isAsking || performance.now() - failedAt < RETRY_MS) return;
  isAsking = true;
  try {
    for (const { id, time } of store.deleted()) {
      // The clock may have been set back since.
      if (Math.abs(Date.now() - time) < SETTLE_MS) continue;
      await api.forget(store.salt(id));
      store.markForgotten(id, time);
    }
    failedAt = -Infinity;
  } catch {
    failedAt = performance.now();
  }
  isAsking = false;
}

/** Whether the server could not be made to forget a chat. */
export function isBehind() {
  return failedAt > -Infinity && store.deleted().length > 0;
}
