import type * as node from "../copy.js";

export const copyApart: typeof node.copyApart = (source, target) => target.set(source);
