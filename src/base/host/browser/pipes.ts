import type * as node from "../pipes.js";
import { cannotRead } from "./forms.js";

export const labelOfPath: typeof node.labelOfPath = (path) => path;
export const isPipe: typeof node.isPipe = async () => false;
export const readInOrder: typeof node.readInOrder = cannotRead;
