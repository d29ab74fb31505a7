export class LruCache<Value> {
  readonly #entries = new Map<string, { value: Value; used: number }>();
  readonly #limit: number;
  readonly #evict: ((value: Value) => void) | undefined;
  #clock = 0;

  constructor(limit: number, evict?: (value: Value) => void) {
    this.#limit = limit;
    this.#evict = evict;
  }

  has(key: string): boolean {
    return this.#entries.has(key);
  }

  getOrCreate(key: string, create: () => Value): Value {
    let entry = this.#entries.get(key);
    if (entry === undefined) {
      entry = { value: create(), used: 0 };
      if (this.#entries.size >= this.#limit) this.#evictOldest();
      this.#entries.set(key, entry);
    }
    entry.used = ++this.#clock;
    return entry.value;
  }

  clear(): void {
    for (const { value } of this.#entries.values()) this.#evict?.(value);
    this.#entries.clear();
  }

  #evictOldest(): void {
    const [key, { value }] = [...this.#entries].reduce((oldest, entry) =>
      entry[1].used < oldest[1].used ? entry : oldest,
    );
    this.#entries.delete(key);
    this.#evict?.(value);
  }
}
