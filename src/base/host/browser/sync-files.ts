import type * as node from "../sync-files.js";
import { cannotRead, cannotWrite } from "./stubs.js";

export const sourceOfDescriptor: typeof node.sourceOfDescriptor = (_, label) => cannotRead(label);
export const withSourceOfFile: typeof node.withSourceOfFile = cannotRead;
export const appendSync: typeof node.appendSync = (_, label) => cannotWrite(label);
export const writeAtomicallySync: typeof node.writeAtomicallySync = cannotWrite;
