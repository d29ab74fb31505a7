/** The source of the browser build's worker.js. */
import { runWorkerModule } from "./base/host/browser/workers.js";

runWorkerModule({
  "/worker.js": () => import("./backends/cpu/threads/worker.js"),
  "/encode-worker.js": () => import("./quantize/encode-worker.js"),
});
