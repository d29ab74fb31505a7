export {
  type AudioSource,
  openRecording,
  type Recording,
  type RecordingOptions,
  type Samples,
} from "../../formats/audio/open.js";
export { loadSpeechModel } from "./load.js";
export type { FrameLogits, ListenOptions, SpeechModel, TranscribeOptions } from "./model.js";
