// Makes this process start its children under the emulator.
process.execPath = require("node:path").join(__dirname, "node");
