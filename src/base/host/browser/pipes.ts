import type * as node from "../pipes.js";
import { cannotRead } from "./stubs.js";

export const labelOfPath: typeof node.labelOfPath = (path) => path;
export const isPipe: typeof node.isPipe = async () => false;
export const readStream: typeof node.readStream = cannotRead;
