// Real ggml at its best: a graph and a plan built once, a thread pool that stays hot, weights in any buffer type.
import type { HostBytes } from "ggml-ts";
import { MIB } from "../machine.js";
import type { Contender } from "../measure.js";
import { type Graph, waysOf } from "./ggml-graphs.js";
import { bufferTypes, cpu, ggml, newPool, type Pointer, typeNumber } from "./ggml-library.js";
import type { Peer } from "./peer.js";

export function ggmlPeer(): Peer {
  const backend: Pointer = cpu.newBackend();
  const types = bufferTypes(ggml.deviceOf(backend));
  ggml.freeBackend(backend);
  return {
    name: "ggml",
    version: ggml.version(),
    async prepare({ steps }, threads) {
      const ways = await Promise.all(steps.map(waysOf));
      const weightTypes = steps[0].op === "linear" ? types : [ggml.plainBufferType()];
      return Object.keys(ways[0]).flatMap((way) => {
        const graphs = ways.map((each) => each[way]);
        return weightTypes.flatMap((type) => prepare(type, way, graphs, threads) ?? []);
      });
    },
  };
}

/** Undefined if weights of that buffer type cannot do this work. */
function prepare(weightType: Pointer, way: string, graphs: readonly Graph[], threads: number): Contender | undefined {
  const cleanups: (() => void)[] = [];
  const own = (pointer: Pointer | null, free: (pointer: Pointer) => void): Pointer => {
    if (!pointer) throw new Error("ggml ran out of memory");
    cleanups.unshift(() => free(pointer));
    return pointer;
  };
  const dispose = (): void => {
    for (const cleanup of cleanups) cleanup();
  };
  const newContext = (): Pointer => own(ggml.init({ mem_size: 4 * MIB, mem_buffer: null, no_alloc: true }), ggml.free);
  const contents = new Map<Pointer, Uint8Array>();
  const declare = (context: Pointer, { dtype, shape, bytes }: HostBytes): Pointer => {
    const tensor = ggml.newTensor(context, typeNumber(dtype), shape.length, shape.toReversed());
    contents.set(tensor, bytes);
    return tensor;
  };

  const [weights, inputs, context] = [newContext(), newContext(), newContext()];
  const results = graphs.map((build) =>
    build({ context, input: (data) => declare(inputs, data), weight: (data) => declare(weights, data) }),
  );
  const weightBuffer: Pointer | null = ggml.allocate(weights, weightType);
  if (weightBuffer) own(weightBuffer, ggml.freeBuffer);
  own(ggml.allocate(inputs, ggml.plainBufferType()), ggml.freeBuffer);
  const backend = own(cpu.newBackend(), ggml.freeBackend);
  if (!results.every((result) => ggml.supportsOp(ggml.deviceOf(backend), result))) return void dispose();
  for (const [tensor, bytes] of contents) ggml.setTensor(tensor, bytes, 0, bytes.length);

  const pool = own(newPool(threads), cpu.freePool);
  cpu.setThreads(backend, threads);
  cpu.setPool(backend, pool);
  const graph = ggml.newGraph(context);
  for (const result of results) {
    ggml.setOutput(result);
    ggml.expandGraph(graph, result);
  }
  // As in llama.cpp, this lets ops work in place.
  const allocator = own(ggml.newGraphAllocator(ggml.plainBufferType()), ggml.freeGraphAllocator);
  if (!ggml.allocateGraph(allocator, graph)) throw new Error("ggml ran out of memory");
  const plan = own(ggml.newPlan(backend, graph), (pointer) => ggml.freePlan(backend, pointer));

  return {
    label:
      weightType === ggml.plainBufferType() ? way : ggml.bufferTypeName(weightType).replace("CPU_", "").toLowerCase(),
    run: () => {
      const status = ggml.computePlan(backend, plan);
      if (status !== 0) throw new Error(`ggml failed with status ${status}`);
    },
    // The next run wakes the pool.
    rest: () => cpu.pausePool(pool),
    results: async () => results.map(read),
    dispose,
  };
}

function read(tensor: Pointer): Float32Array {
  const values = new Float32Array(ggml.elementCount(tensor));
  ggml.getTensor(tensor, values, 0, values.byteLength);
  return values;
}
