import type * as node from "../file-reader.js";
import { cannotRead } from "./forms.js";

export const FileReader: Pick<typeof node.FileReader, "open"> = { open: async (path: string) => cannotRead(path) };
