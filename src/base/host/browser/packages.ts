import type * as node from "../packages.js";

/** A page has no packages to look among. */
export const requireIfInstalled: typeof node.requireIfInstalled = () => undefined;
