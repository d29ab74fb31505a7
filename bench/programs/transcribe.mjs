// Transcribes a file of f32 samples, with timed words, and prints the peak RSS in bytes.
import { readFileSync } from "node:fs";
import { openDevice } from "../../dist/index.js";
import { loadSpeechModel } from "../../dist/models/index.js";

const [threads, path, audio] = process.argv.slice(2);
const model = await loadSpeechModel(await openDevice({ threads: Number(threads) }), path);
const samples = new Float32Array(new Uint8Array(readFileSync(audio)).buffer);
await model.transcribe({ samples, sampleRate: 16000 }, { timestamps: "word" });
console.log(/VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] * 1024);
