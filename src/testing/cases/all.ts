import type { OpCase } from "../case.js";
import { ELEMENTWISE_CASES } from "./elementwise.js";
import { LAYOUT_CASES } from "./layout.js";
import { NETWORK_CASES } from "./networks.js";
import { SPATIAL_CASES } from "./spatial.js";

export const ALL_CASES: readonly OpCase[] = [...ELEMENTWISE_CASES, ...LAYOUT_CASES, ...NETWORK_CASES, ...SPATIAL_CASES];
