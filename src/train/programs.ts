import type { Device, Program, Tensors } from "../index.js";

/** A function that is compiled once for each number of items, which a batch's shapes need not reveal. */
export class BatchPrograms<Inputs, Outputs> {
  readonly #device: Device;
  readonly #body: (inputs: Inputs, items: number) => Outputs & Tensors<Outputs>;
  readonly #programs = new Map<number, Program<Inputs, Outputs>>();

  constructor(device: Device, body: (inputs: Inputs, items: number) => Outputs & Tensors<Outputs>) {
    this.#device = device;
    this.#body = body;
  }

  for(items: number): Program<Inputs, Outputs> {
    const program =
      this.#programs.get(items) ?? this.#device.compile<Inputs, Outputs>((inputs: Inputs) => this.#body(inputs, items));
    this.#programs.set(items, program);
    return program;
  }
}
