import type * as node from "../copy.js";

export const memcpy: typeof node.memcpy = (source, target) => target.set(source);
