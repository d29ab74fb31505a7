// Vitest itself runs on the host, and only the process in which it runs the tests is emulated.
import { fileURLToPath } from "node:url";
import { emulatedConfig } from "../emulated-config.js";

process.execPath = fileURLToPath(new URL("node", import.meta.url));

export default emulatedConfig({ testTimeout: 3_600_000, hookTimeout: 600_000 });
