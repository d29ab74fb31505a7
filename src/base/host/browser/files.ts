import type * as node from "../files.js";
import { cannotRead } from "./stubs.js";

export const statusOf: typeof node.statusOf = async (path) => cannotRead(path);
export const isFile: typeof node.isFile = async (path) => cannotRead(path);

export const resolveOnPage: typeof node.resolveOnPage = (text) => {
  const base = globalThis.document?.baseURI ?? location.href;
  return text !== "" && !URL.canParse(text) && URL.canParse(text, base) ? new URL(text, base).href : text;
};

export const pathOfUrl: typeof node.pathOfUrl = (url) => cannotRead(String(url));
export const baseName: typeof node.baseName = (path) => path.slice(path.lastIndexOf("/") + 1);
export const parentPath: typeof node.parentPath = cannotRead;
export const joinPath: typeof node.joinPath = (...parts) => cannotRead(parts.join("/"));

export const labelOfPath: typeof node.labelOfPath = (path) => path;
export const isPipe: typeof node.isPipe = async () => false;
export const readStream: typeof node.readStream = cannotRead;
