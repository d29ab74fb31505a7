import { setWorkerUrl } from "ggml-ts";
import { startBackends } from "./backend-panel.js";
import { DigitsPanel } from "./digits/panel.js";
import { ModelPanel } from "./model/panel.js";

// The Content-Security-Policy allows no blob: worker.
setWorkerUrl("ggml-ts/worker.js");
startBackends([new DigitsPanel(), new ModelPanel()]);
