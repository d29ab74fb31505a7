// Combining a value from every invocation of a workgroup. All must make the call, and all get the result.
import type { Shader } from "./shader.js";

/** Declares `name(value, local)`. `combine` gives an expression, and must be associative and commutative. */
export function treeFold(
  shader: Shader,
  name: string,
  type: string,
  size: number,
  combine: (a: string, b: string) => string,
): string {
  const slots = `${name}Slots`;
  return shader.declare(
    name,
    () => `var<workgroup> ${slots}: array<${type}, ${size}>;
    fn ${name}(value: ${type}, local: u32) -> ${type} {
      workgroupBarrier();
      ${slots}[local] = value;
      workgroupBarrier();
      for (var half = ${size / 2}u; half > 0u; half >>= 1u) {
        if (local < half) { ${slots}[local] = ${combine(`${slots}[local]`, `${slots}[local + half]`)}; }
        workgroupBarrier();
      }
      return ${slots}[0];
    }`,
  );
}

/** With subgroups it takes two barriers. WGSL does not say which invocations share a subgroup, so this does not ask. */
export function workgroupSum(shader: Shader, type: "f32" | "vec4f", size: number): string {
  const name = `sum${size}${type}`;
  if (!shader.target.hasSubgroups) return treeFold(shader, name, type, size, (a, b) => `${a} + ${b}`);
  shader.enable("subgroups");
  return shader.declare(
    name,
    () => `var<workgroup> ${name}Slots: array<${type}, ${size}>;
    fn ${name}(value: ${type}, local: u32) -> ${type} {
      let rank = subgroupExclusiveAdd(1u);
      let members = subgroupAdd(1u);
      let partial = subgroupAdd(value);
      workgroupBarrier();
      ${name}Slots[local] = select(${type}(), partial, rank == 0u);
      workgroupBarrier();
      var total = ${type}();
      for (var slot = rank; slot < ${size}u; slot += members) { total += ${name}Slots[slot]; }
      return subgroupAdd(total);
    }`,
  );
}
