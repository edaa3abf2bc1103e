// The browser's local storage, with an overflow for what it refuses.
//
// Invariant: what was set can be read until it is removed. The overflow is this tab's own. It outlasts a reload,
// as session storage has a quota of its own, and it moves to local storage once there is room.

/**
 * @typedef {object} OverflowEntry
 * @property {string} value
 * @property {boolean} replaces Whether local storage had an older value. If that goes, the key was removed.
 */

const OVERFLOW_KEY = "ruminate.overflow.v1";

/** @type {Map<string, OverflowEntry>} */
const overflow = attempt(() => new Map(JSON.parse(sessionStorage.getItem(OVERFLOW_KEY) ?? "[]"))) ?? new Map();

/** @param {string} key */
export function get(key) {
  const entry = overflow.get(key);
  const stored = getStored(key);
  return entry && (stored !== undefined || !entry.replaces) ? entry.value : stored;
}

/**
 * @param {string} key
 * @param {string} value
 */
export function set(key, value) {
  if (!trySet(key, value)) {
    overflow.set(key, { value, replaces: getStored(key) !== undefined });
    saveOverflow();
  } else if (overflow.delete(key)) {
    saveOverflow();
  }
}

/** @param {string} key */
export function remove(key) {
  attempt(() => localStorage.removeItem(key));
  if (overflow.delete(key)) saveOverflow();
}

export function keys() {
  return [...new Set([...(attempt(() => Object.keys(localStorage)) ?? []), ...overflow.keys()])];
}

/** The keys whose values would be lost if this tab were closed. */
export function overflowKeys() {
  return [...overflow.keys()];
}

/** Moves what now fits to local storage. */
export function drain() {
  const before = overflow.size;
  for (const [key, { value }] of overflow) {
    if (get(key) === undefined || trySet(key, value)) overflow.delete(key);
  }
  if (overflow.size < before) saveOverflow();
}

/** @param {string} key */
function getStored(key) {
  return attempt(() => localStorage.getItem(key)) ?? undefined;
}

/**
 * @param {string} key
 * @param {string} value
 */
function trySet(key, value) {
  attempt(() => localStorage.setItem(key, value));
  return getStored(key) === value;
}

function saveOverflow() {
  attempt(() => sessionStorage.setItem(OVERFLOW_KEY, JSON.stringify([...overflow])));
}

/**
 * Gives `undefined` if `use` throws: storage may be full, damaged or turned off.
 * @template T
 * @param {() => T} use
 */
export function attempt(use) {
  try {
    return use();
  } catch {
    return undefined;
  }
}
