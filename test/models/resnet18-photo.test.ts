// How the ResNet-18 example reads photos of every kind.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import sharp from "sharp";
import { expect, test } from "vitest";
import { readPhoto } from "../../examples/resnet18-photo.mjs";
import { temporaryFolder } from "./support.js";

/** Gives back a 4 x 4 crop's bytes, with no scaling if the shorter side is 4. */
const AS_BYTES = { input_size: [3, 4, 4], crop_pct: 1, mean: [0, 0, 0], std: [1 / 255, 1 / 255, 1 / 255] };

function image(width: number, height: number, pixel: (x: number, y: number) => number[]) {
  const pixels = Array.from({ length: width * height }, (_, i) => pixel(i % width, Math.floor(i / width)));
  return sharp(Uint8Array.from(pixels.flat()), { raw: { width, height, channels: pixels[0].length } });
}

async function read(file: Uint8Array | Promise<Uint8Array>): Promise<number[]> {
  const path = join(temporaryFolder(), "photo");
  writeFileSync(path, await file);
  return Array.from((await readPhoto(path, AS_BYTES)).data, Math.round);
}

const planes = (pixel: (x: number, y: number) => number[]): number[] =>
  Array.from({ length: 48 }, (_, i) => pixel(i % 4, (i >> 2) % 4)[i >> 4]);
const colours = (x: number, y: number): number[] => [10 * x, 10 * y, 200];

test.each([
  [5, 0],
  [6, 1],
  [7, 2],
  [9, 2],
])("a width of %d is cropped from column %d, as torchvision does", async (width, left) => {
  expect(await read(image(width, 4, colours).png().toBuffer())).toEqual(planes((x, y) => colours(x + left, y)));
});

test("a photo is turned by its EXIF orientation before it is cropped", async () => {
  const turned = image(4, 6, colours).withMetadata({ orientation: 6 }).png().toBuffer();
  expect(await read(turned)).toEqual(planes((x, y) => colours(y, 4 - x)));
});

test.each([
  ["grey", image(4, 4, () => [90]).toColourspace("b-w"), [90, 90, 90]],
  ["transparent grey", image(4, 4, () => [90, 0]).toColourspace("b-w"), [255, 255, 255]],
  ["half transparent", image(4, 4, () => [0, 255, 0, 128]), [127, 255, 127]],
  ["16-bit", image(4, 4, () => [10, 90, 200]).toColourspace("rgb16"), [10, 90, 200]],
  ["one-pixel", image(1, 1, () => [10, 90, 200]), [10, 90, 200]],
])("a %s image becomes RGB", async (_, source, expected) => {
  expect(await read(source.png().toBuffer())).toEqual(planes(() => expected));
});

test("an empty or truncated file is refused in one line", async () => {
  const whole = readFileSync(new URL("../fixtures/resnet18/coffee.jpg", import.meta.url));
  for (const length of [0, whole.length / 2])
    await expect(read(whole.subarray(0, length))).rejects.toThrow(/^cannot read .*photo as an image: .+$/);
});
