import { startBackends } from "./backend-panel.js";
import { DigitsPanel } from "./digits/panel.js";
import { ModelPanel } from "./model/panel.js";

startBackends([new DigitsPanel(), new ModelPanel()]);
