// Turns a picture into a data URL that is small enough to keep with its chat.

/** A browser stores about 5 MB in all. */
const MAX_URL_CHARS = 500_000;
const MAX_FILE_BYTES = 64_000_000;
/** The longer side in pixels, and the JPEG quality, of each try. */
const TRIES = [[2560, 0.9], [2048, 0.85], [1600, 0.8], [1280, 0.7], [800, 0.6]];

/**
 * Whether this is a data URL of an image that the server reads, and so nothing that the page would have to fetch.
 * @param {unknown} url
 */
export function isPictureUrl(url) {
  return typeof url === "string" && /^data:image\/(png|jpeg|webp|gif);base64,/.test(url);
}

/**
 * A small file stays as it is. Gives `undefined` if the browser cannot read the picture.
 * @param {File} file
 */
export async function pictureUrl(file) {
  if (file.size > MAX_FILE_BYTES) return undefined;
  const bitmap = await createImageBitmap(file).catch(() => undefined);
  if (!bitmap) return undefined;
  let url = file.size < MAX_URL_CHARS ? await dataUrl(file) : "";
  for (const [side, quality] of TRIES) {
    if (isPictureUrl(url) && url.length <= MAX_URL_CHARS) break;
    url = scaled(bitmap, side).toDataURL("image/jpeg", quality);
  }
  bitmap.close();
  return url;
}

/**
 * @param {ImageBitmap} bitmap
 * @param {number} longestSide
 */
function scaled(bitmap, longestSide) {
  const scale = Math.min(1, longestSide / Math.max(bitmap.width, bitmap.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas;
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function dataUrl(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(String(reader.result));
    reader.readAsDataURL(file);
  });
}
