import type * as node from "../native.js";

export const loadNativeHost: typeof node.loadNativeHost = () => ({ unavailable: "a browser cannot run native code" });
export const needsOptIn: typeof node.needsOptIn = () => undefined;
export const nativeHostIfLoaded: typeof node.nativeHostIfLoaded = () => undefined;
