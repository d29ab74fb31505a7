// The gated MLP: SwiGLU, or GeGLU.
import type { Tensor } from "../../index.js";
import { type Linear, type Stored, stored } from "../architecture.js";
import type { Block, Decoder, LayerScope } from "./decoder.js";

export type Activation = (x: Tensor) => Tensor;

export interface MlpOptions {
  readonly ffnWidth: number;
  /** The default is SiLU. */
  readonly activation?: Activation;
  /** Whether a folder has biases. */
  readonly bias?: boolean;
  /** In place of `gate_proj` and `up_proj`: a layer that gives their outputs side by side. */
  readonly gateUp?: Stored<Linear>;
  /** In place of `down_proj`. */
  readonly down?: Stored<Linear>;
}

/** The settings of a SwiGLU MLP. Any other activation is refused. */
export function readMlp({ config }: Decoder, defaultWidth?: number): MlpOptions {
  config.transformers.choice("hidden_act", ["silu", "swish"], "silu");
  if (config.isGguf) config.choice("hidden_activation", ["silu", "swish", "swiglu"], "silu");
  return { ffnWidth: config.count(["intermediate_size", "feed_forward_length"], { transformers: defaultWidth }) };
}

export function gatedMlp(layer: LayerScope, options: MlpOptions): Stored<Block> {
  const { ffnWidth, bias, activation = (x: Tensor): Tensor => x.silu() } = options;
  const { width } = layer.decoder;
  const weights = {
    gateUp:
      options.gateUp ??
      stored.joined(
        layer.linear("mlp.gate_proj", "ffn_gate", [ffnWidth, width], { bias }),
        layer.linear("mlp.up_proj", "ffn_up", [ffnWidth, width], { bias }),
      ),
    down: options.down ?? layer.linear("mlp.down_proj", "ffn_down", [width, ffnWidth], { bias }),
  };
  return stored.block(
    weights,
    ({ gateUp, down }): Block =>
      (x) => {
        const [gate, up] = gateUp(x).split(ffnWidth, -1);
        return down(activation(gate).mul(up));
      },
  );
}
