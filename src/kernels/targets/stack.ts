const PAGE = 4096;

/**
 * Stack probes, for both native targets: the offsets in a new frame to touch, in order, before using it. Windows grows
 * a stack only through the guard page beneath it, and elsewhere this keeps a large frame from skipping the guard.
 */
export function stackProbeOffsets(frameBytes: number): number[] {
  // Half a page at a time leaves room for what was pushed, or skipped for alignment, above the frame.
  const step = PAGE / 2;
  if (frameBytes <= step) return [];
  return Array.from({ length: Math.ceil(frameBytes / step) }, (_, index) =>
    Math.max(0, frameBytes - (index + 1) * step),
  );
}
