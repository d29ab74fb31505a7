import type * as node from "../copy.js";

export const fastCopy: typeof node.fastCopy = (source, target) => target.set(source);
