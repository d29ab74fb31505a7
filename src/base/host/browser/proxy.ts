import type * as node from "../proxy.js";

export const routeFor: typeof node.routeFor = () => ({ init: {}, note: "" });
