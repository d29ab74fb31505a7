import type * as node from "../gpu.js";

export const loadGpu: typeof node.loadGpu = async () => {
  if (navigator.gpu) return navigator.gpu;
  const unavailable = isSecureContext
    ? "this browser has no WebGPU, or has it turned off; try a recent Chrome, Edge, Firefox or Safari"
    : "WebGPU needs a secure context; serve the page over https or from localhost";
  return { unavailable };
};
