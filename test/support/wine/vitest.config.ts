// Vitest itself runs under Wine.
import { emulatedConfig } from "../emulated-config.js";

export default emulatedConfig({ testTimeout: 600_000 });
