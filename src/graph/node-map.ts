// A map from nodes, for the passes that visit every node of a graph. Nodes that are made together have neighbouring ids
// and are visited together, so pages of an array indexed by id stay in cache, where a hash table of a large graph does not.

const PAGE_LENGTH = 128;

interface Numbered {
  readonly id: number;
}

/** Undefined is not a value. */
export class NodeMap<Value> {
  readonly #pages = new Map<number, (Value | undefined)[]>();
  #pageNumber = -1;
  #page: (Value | undefined)[] | undefined;

  get({ id }: Numbered): Value | undefined {
    return this.#pageOf(id)?.[id % PAGE_LENGTH];
  }

  has(node: Numbered): boolean {
    return this.get(node) !== undefined;
  }

  set({ id }: Numbered, value: Value): void {
    let page = this.#pageOf(id);
    if (page === undefined) {
      page = new Array(PAGE_LENGTH).fill(undefined);
      this.#pages.set(this.#pageNumber, page);
      this.#page = page;
    }
    page[id % PAGE_LENGTH] = value;
  }

  /** In the order of the nodes' ids. */
  values(): Value[] {
    const values: Value[] = [];
    for (const [, page] of [...this.#pages].sort((a, b) => a[0] - b[0])) {
      for (let i = 0; i < PAGE_LENGTH; i++) if (page[i] !== undefined) values.push(page[i] as Value);
    }
    return values;
  }

  #pageOf(id: number): (Value | undefined)[] | undefined {
    const pageNumber = Math.floor(id / PAGE_LENGTH);
    if (pageNumber !== this.#pageNumber) {
      this.#pageNumber = pageNumber;
      this.#page = this.#pages.get(pageNumber);
    }
    return this.#page;
  }
}
