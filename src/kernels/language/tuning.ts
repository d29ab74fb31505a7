/** What was found by measuring on a target's processors, where its lanes and registers do not decide. */
export interface Tuning {
  /** How much of L2 a GEMM's block of B may take. */
  readonly blockBytes: number;
  /** Whether loads outrun the hardware's prefetchers, so that kernels prefetch even short runs, and what is in L2. */
  readonly prefetchesMore: boolean;
  /** Up to this many rows, a quantised matmul unpacks its weights in the microkernel, and not beforehand. */
  readonly unpackingRows: number;
  /** The tile that multiplies weights unpacked beforehand. Its partial sums take about half of the registers. */
  readonly expandedTile: { readonly rows: number; readonly vectors: number };
  /** How many output channels a direct convolution's tile has. */
  readonly convolutionRows: number;
  /** How many output channels Winograd's tile has, where the outputs come in such multiples. */
  readonly winogradOutputs: number;
}

/** Measured with AVX2, on Zen and Xeon processors. Other targets change what they must. */
export const BASE_TUNING: Tuning = {
  blockBytes: 256 * 1024,
  prefetchesMore: false,
  unpackingRows: 8,
  expandedTile: { rows: 4, vectors: 2 },
  convolutionRows: 4,
  winogradOutputs: 16,
};
