// Reads the text files and pictures that go with a message.

import { pictureUrl } from "./pictures.js";

/** @typedef {import("./store.js").Attachment} Attachment */

/** This is about 500,000 tokens, and nearly half of what a browser stores. */
const MAX_BYTES = 2_000_000;
const MAX_FILES = 50;

/**
 * Returns the chosen files that a message can take, and a sentence for each one that was refused.
 * @param {Attachment[]} attached
 * @param {File[]} chosen
 * @param {boolean} seesImages
 */
export async function attach(attached, chosen, seesImages) {
  if (attached.length + chosen.length > MAX_FILES) {
    return { added: [], refusals: [`A message takes ${MAX_FILES} files at most; choose fewer.`] };
  }
  const added = [];
  const refusals = [];
  let room = MAX_BYTES - new Blob(attached.map(({ text }) => text)).size;
  for (const file of chosen) {
    // A drawing in SVG is text.
    if (file.type.startsWith("image/") && !file.type.includes("svg")) {
      const image = seesImages ? await pictureUrl(file) : undefined;
      if (image) added.push({ name: file.name, text: "", image });
      else if (seesImages) refusals.push(`${file.name} cannot be read as a picture; save it as PNG or JPEG, under 64 MB.`);
      else refusals.push(`${file.name} is a picture, and this model reads text only.`);
      continue;
    }
    const text = file.size <= room ? await readText(file) : undefined;
    if (text !== undefined) {
      added.push({ name: file.name, text });
      room -= file.size;
    } else if (file.size > room) {
      refusals.push(`${file.name} is too large: a message takes 2 MB of files at most.`);
    } else {
      refusals.push(`${file.name} is not UTF-8 text; save it as that, or paste its text.`);
    }
  }
  return { added, refusals };
}

/**
 * Gives `undefined` for anything else, such as a PDF or a folder.
 * @param {File} file
 */
async function readText(file) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
    return text.includes("\0") ? undefined : text.replaceAll("\r\n", "\n");
  } catch {
    return undefined;
  }
}

/** @param {Attachment} file */
export function fileLabel({ name, text, image }) {
  if (image) return name;
  return `${name} (${Math.ceil(new Blob([text]).size / 1000)} kB)`;
}
