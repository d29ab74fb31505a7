// Opening a GGUF file, and keeping its model on the chosen device.
import { openGguf } from "ggml-ts/gguf";
import { type LanguageModel, type LoadModelOptions, loadModel } from "ggml-ts/models";
import { byId, bytesText } from "../dom.js";
import { showError } from "../errors.js";
import type { Panel, Workbench } from "../workbench.js";
import { Conversation, failure, status } from "./conversation.js";
import { hideInspector, inspect } from "./inspector.js";
import { onFileChosen } from "./picker.js";

const bar = byId<HTMLProgressElement>("loading");
const layersField = byId<HTMLInputElement>("gpu-layers");

interface Chosen {
  readonly file: File;
  readonly hasTemplate: boolean;
}

export class ModelPanel implements Panel {
  readonly #conversation = new Conversation();
  #workbench: Workbench | undefined;
  #latestFile: File | undefined;
  #chosen: Chosen | undefined;
  #model: LanguageModel | undefined;
  #loading = new AbortController();
  /** Loads take turns, so that two models are never in memory. */
  #lastLoad: Promise<void> = Promise.resolve();

  constructor() {
    onFileChosen((file) => this.#open(file));
    layersField.addEventListener("change", () => layersField.reportValidity() && this.#reload());
  }

  use(workbench: Workbench | undefined): void {
    this.#workbench = workbench;
    byId("offload").hidden = workbench?.device.info.adapter === undefined;
    this.#reload();
  }

  async #open(file: File): Promise<void> {
    this.#latestFile = file;
    this.#chosen = undefined;
    this.#reload();
    hideInspector();
    try {
      const gguf = await openGguf(file);
      await gguf.close();
      if (file !== this.#latestFile) return;
      inspect(gguf, file.size);
      this.#chosen = { file, hasTemplate: gguf.metadata.has("tokenizer.chat_template") };
      this.#reload();
    } catch (error) {
      if (file === this.#latestFile) showError(failure, "This file cannot be opened", error);
    }
  }

  /** Frees the model, and loads the chosen one if there is a device for it. */
  #reload(): void {
    const [workbench, chosen] = [this.#workbench, this.#chosen];
    this.#loading.abort();
    this.#loading = new AbortController();
    const stop = this.#loading.signal;
    this.#conversation.begin(undefined);
    this.#lastLoad = this.#lastLoad
      .then(async () => {
        const old = this.#model;
        this.#model = undefined;
        await old?.dispose();
        if (workbench && chosen && !stop.aborted) {
          await workbench.run((signal) => this.#load(workbench, chosen, signal), stop);
        }
      })
      .catch((error) => {
        if (stop.aborted) return;
        status.textContent = "";
        showError(failure, "This model cannot be run", error);
      });
  }

  async #load(workbench: Workbench, { file, hasTemplate }: Chosen, signal: AbortSignal): Promise<void> {
    const { device } = workbench;
    const offload = device.info.adapter && layersField.value !== "" ? { gpuLayers: layersField.valueAsNumber } : {};
    const onProgress: LoadModelOptions["onProgress"] = ({ loaded, total }) => {
      Object.assign(bar, { max: total, value: loaded });
    };
    status.textContent = `Loading ${bytesText(file.size)}…`;
    Object.assign(bar, { hidden: false, value: 0 });
    try {
      const model = await loadModel(device, file, { ...offload, signal, onProgress });
      this.#model = model;
      if (signal.aborted) return;
      this.#conversation.begin({ workbench, model, chat: hasTemplate ? model.createChat() : undefined });
    } finally {
      bar.hidden = true;
    }
  }
}
