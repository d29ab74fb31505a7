// A folder of labelled images, laid out as MNIST is.

import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { GgmlError, type Tensor } from "../index.js";
import { type Dataset, dataset, type IdxArray, readIdx } from "../train/index.js";

export type ImageBatch = Record<"images" | "labels", Tensor>;

export interface ImageSets {
  readonly training: Dataset<ImageBatch>;
  readonly test: Dataset<ImageBatch>;
  readonly height: number;
  readonly width: number;
  readonly classes: number;
}

const PARTS = { train: "train", t10k: "(t10k|test)" } as const;
const RANKS = { images: 3, labels: 1 } as const;

function listFolder(folder: string): Promise<string[]> {
  return readdir(folder).catch((cause: NodeJS.ErrnoException) => {
    const isMissing = cause.code === "ENOENT" || cause.code === "ENOTDIR";
    const reason = isMissing ? "there is no such folder" : cause.message;
    throw new GgmlError(isMissing ? "NOT_FOUND" : "IO", `cannot read the data in ${folder}: ${reason}`, { cause });
  });
}

/** Copies differ in their dots and dashes, and some put the data set's name first. */
async function findFile(folder: string, part: keyof typeof PARTS, kind: keyof typeof RANKS): Promise<string> {
  const pattern = new RegExp(`^(\\w[\\w-]*[-_])?${PARTS[part]}[-_]${kind}([-._]idx\\d?)?([-._]ubyte)?(\\.gz)?$`, "i");
  // Sorting puts a raw file before its gzipped copy.
  const names = (await listFolder(folder)).filter((name) => pattern.test(name)).sort();
  if (names.length === 0) {
    const usual = `${part}-${kind}-idx${RANKS[kind]}-ubyte`;
    throw new GgmlError(
      "NOT_FOUND",
      `${folder} has no ${usual}, raw or gzipped; name the folder with the four IDX files`,
    );
  }
  if (new Set(names.map((name) => pattern.exec(name)?.[1])).size > 1) {
    throw new GgmlError(
      "ARGUMENT",
      `${folder} holds several data sets (${names.join(", ")}); give each its own folder`,
    );
  }
  return join(folder, names[0]);
}

type Part = IdxArray & { readonly path: string };

async function readPart(folder: string, part: keyof typeof PARTS): Promise<Record<keyof typeof RANKS, Part>> {
  const read = async (kind: keyof typeof RANKS): Promise<Part> => {
    const path = await findFile(folder, part, kind);
    const { shape, data } = await readIdx(path);
    if (data instanceof Uint8Array && shape.length === RANKS[kind] && data.length > 0) return { shape, data, path };
    const wanted = kind === "images" ? "[count, height, width]" : "[count]";
    const found = `${data.constructor.name.replace("Array", "").toLowerCase()} of shape [${shape.join(", ")}]`;
    throw new GgmlError(
      "FORMAT",
      `${path} holds ${found}, but ${kind} must be uint8 of shape ${wanted}, and not empty`,
    );
  };
  const [images, labels] = [await read("images"), await read("labels")];
  if (images.shape[0] === labels.shape[0]) return { images, labels };
  throw new GgmlError(
    "FORMAT",
    `${images.path} has ${images.shape[0]} images, but ${labels.path} has ${labels.shape[0]} labels`,
  );
}

/** The classes are the numbers from 0 to the highest training label. */
export async function readImageSets(folder: string): Promise<ImageSets> {
  const [training, test] = [await readPart(folder, "train"), await readPart(folder, "t10k")];
  const [size, testSize] = [training, test].map(({ images }) => images.shape.slice(1).join(" x "));
  if (size !== testSize) {
    throw new GgmlError("FORMAT", `${test.images.path} has images of ${testSize}, but the training images are ${size}`);
  }
  const classes = Math.max(...new Set(training.labels.data)) + 1;
  const stray = test.labels.data.findIndex((label) => label >= classes);
  if (stray >= 0) {
    const fault = `label ${test.labels.data[stray]} of item ${stray} is out of range`;
    throw new GgmlError("FORMAT", `${test.labels.path}: ${fault}, since the training labels end at ${classes - 1}`);
  }
  const [, height, width] = training.images.shape;
  return { training: dataset(training), test: dataset(test), height, width, classes };
}
