import type * as node from "../file-writer.js";
import { cannotWrite } from "./stubs.js";

export const writeAtomically: typeof node.writeAtomically = async (path) => cannotWrite(path);
export const checkWritable: typeof node.checkWritable = async (path) => cannotWrite(path);
export const writeAllAtomically: typeof node.writeAllAtomically = async ([path]) => cannotWrite(path);
