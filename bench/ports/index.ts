import { ARRAY_PORTS } from "./arrays.js";
import { LAYER_PORTS } from "./layers.js";
import { LOOP_PORTS } from "./loops.js";
import { NETWORK_PORTS } from "./networks.js";
import type { Port } from "./port.js";
import { RECURRENCE_PORTS } from "./recurrences.js";

export const PORTS: readonly Port[] = [
  ...LOOP_PORTS,
  ...RECURRENCE_PORTS,
  ...NETWORK_PORTS,
  ...LAYER_PORTS,
  ...ARRAY_PORTS,
];
