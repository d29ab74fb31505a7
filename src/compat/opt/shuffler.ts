/** Shuffles by a 48-bit linear congruential generator, with drand48's constants. Every one starts alike. */
export class Shuffler {
  #state = 0x330en;

  shuffle(items: Uint32Array): void {
    for (let last = items.length - 1; last > 0; last--) {
      const other = Math.floor(this.#uniform() * (last + 1));
      [items[last], items[other]] = [items[other], items[last]];
    }
  }

  #uniform(): number {
    this.#state = BigInt.asUintN(48, this.#state * 0x5deece66dn + 11n);
    return Number(this.#state) / 2 ** 48;
  }
}
