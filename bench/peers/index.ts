// Each peer is loaded when a row first needs it.
import type { Peer } from "./peer.js";

const LOADERS = {
  ggml: async () => (await import("./ggml.js")).ggmlPeer(),
  PyTorch: async () => (await import("./pytorch.js")).pytorchPeer(),
  "onnxruntime-node": async () => (await import("./onnxruntime.js")).onnxruntimePeer("onnxruntime-node"),
  "onnxruntime-web": async () => (await import("./onnxruntime.js")).onnxruntimePeer("onnxruntime-web"),
  tfjs: async () => (await import("./tfjs.js")).tfjsPeer(),
  "jax-js": async () => (await import("./jax.js")).jaxPeer(),
} satisfies Record<string, () => Promise<Peer>>;

export type PeerName = keyof typeof LOADERS;

type PeerOf<Name extends PeerName> = Awaited<ReturnType<(typeof LOADERS)[Name]>>;

const loaded = new Map<PeerName, Peer | undefined>();

/** Undefined if it is missing, which is explained the first time. */
export async function loadPeer<Name extends PeerName>(name: Name): Promise<PeerOf<Name> | undefined> {
  if (!loaded.has(name)) {
    const explain = (error: Error): undefined => void console.error(`bench: ${name} is missing: ${error.message}`);
    loaded.set(name, await LOADERS[name]().catch(explain));
  }
  return loaded.get(name) as PeerOf<Name> | undefined;
}
