import { loadNativeHost, type Unavailable } from "../../../../base/host/native.js";
import type * as node from "../native.js";

/** This keeps the generators of machine code out of the browser build. */
export const nativeEngine: typeof node.nativeEngine = () => loadNativeHost() as Unavailable;
