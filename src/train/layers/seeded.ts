const WARM_UP = 16;

/** Numbers from 0 up to 1, from Doty-Humphrey's Small Fast Counting generator. */
export function seededRandom(seed: number): () => number {
  let [a, b, c, count] = [0, seed % 2 ** 32, Math.floor(seed / 2 ** 32), 1];
  const next = (): number => {
    const result = (a + b + count) | 0;
    count = (count + 1) | 0;
    a = b ^ (b >>> 9);
    b = (c + (c << 3)) | 0;
    c = (((c << 21) | (c >>> 11)) + result) | 0;
    return (result >>> 0) / 2 ** 32;
  };
  for (let i = 0; i < WARM_UP; i++) next();
  return next;
}
