/** The source of the browser build's worker.js. */
import { playPart } from "./base/host/browser/workers.js";

playPart({
  "/worker.js": () => import("./backends/cpu/threads/worker.js"),
  "/encode-worker.js": () => import("./quantize/encode-worker.js"),
});
