import type * as node from "../files.js";
import { cannotRead } from "./forms.js";

export const statusOf: typeof node.statusOf = async (path) => cannotRead(path);
export const isFile: typeof node.isFile = async (path) => cannotRead(path);
