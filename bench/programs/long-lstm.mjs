// An LSTM's training, in plain JavaScript so that no loader's memory is counted.
// "train" takes three steps, and prints the peak RSS, the arena and the RSS before any work, in bytes.
// "plan" prints the milliseconds that tracing and planning take.
import { readFileSync } from "node:fs";
import { grad, openDevice, scan, stack, zeros } from "ggml-ts";
import { adamW, init, layers } from "ggml-ts/train";

const [BATCH, WIDTH] = [32, 128];
const [task, form, length, backend, threads] = process.argv.slice(2);
// getrusage would also count what the parent held when it forked.
const peakResident = () => /VmHWM:\s*(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))[1] * 1024;

const device = await openDevice({ backend, threads: Number(threads) });
const idle = peakResident();
const nn = layers(device, { seed: 0 });
const [input, hidden] = [nn.linear(WIDTH, 4 * WIDTH), nn.linear(WIDTH, 4 * WIDTH, { bias: false })];
const parameters = [input.parameters, hidden.parameters];
const optimizer = adamW(parameters, { learningRate: 1e-3 });

function cell([h, c], x) {
  const [i, f, g, o] = input.forward(x).add(hidden.forward(h)).split(WIDTH, -1);
  const next = f.sigmoid().mul(c).add(i.sigmoid().mul(g.tanh()));
  return [o.sigmoid().mul(next.tanh()), next];
}

const FORMS = {
  loop(state, xs) {
    const outputs = [];
    for (let t = 0; t < xs.shape[0]; t++) {
      state = cell(state, xs.select(0, t));
      outputs.push(state[0]);
    }
    return stack(outputs);
  },
  scan(initial, xs) {
    const step = (state, x) => {
      const next = cell(state, x);
      return [next, next[0]];
    };
    return scan(step, initial, xs)[1];
  },
};

const xs = nn.parameter([Number(length), BATCH, WIDTH], init.uniform(-1, 1));
const program = device.compile(() => {
  const loss = FORMS[form]([zeros([BATCH, WIDTH]), zeros([BATCH, WIDTH])], xs)
    .sub(xs)
    .square()
    .mean();
  optimizer.step(grad(loss, parameters));
  return loss;
});

if (task === "plan") {
  const start = performance.now();
  await program.explain();
  console.log(performance.now() - start);
} else {
  const losses = [];
  for (let step = 0; step < 3; step++) losses.push((await program.run()).item());
  if (!(losses[2] < losses[0])) throw new Error(`the loss did not fall: ${losses}`);
  console.log([peakResident(), device.stats.arenaBytes, idle].join("\n"));
}
