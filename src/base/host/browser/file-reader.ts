import type * as node from "../file-reader.js";
import { cannotRead } from "./stubs.js";

export const FileReader: Pick<typeof node.FileReader, "open"> = { open: async (path: string) => cannotRead(path) };
