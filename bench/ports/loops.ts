// Loops over time, written out and with `scan`. PyTorch has only the first form.
import { concat, scan, stack, type Tensor, zeros } from "ggml-ts";
import { normal, type Port, port, trained, weight } from "./port.js";

const [BATCH, WIDTH] = [32, 128];

type LstmState = [h: Tensor, c: Tensor];
type LstmWeights = Readonly<Record<"wx" | "wh" | "bias", Tensor>>;

function lstmCell({ wx, wh, bias }: LstmWeights, [h, c]: LstmState, x: Tensor): LstmState {
  const [i, f, g, o] = x.linear(wx, bias).add(h.linear(wh)).split(WIDTH, -1);
  const next = f.sigmoid().mul(c).add(i.sigmoid().mul(g.tanh()));
  return [o.sigmoid().mul(next.tanh()), next];
}

const LSTM_FORMS = {
  loop(weights: LstmWeights, state: LstmState, xs: Tensor): Tensor {
    const outputs: Tensor[] = [];
    for (let t = 0; t < xs.shape[0]; t++) {
      state = lstmCell(weights, state, xs.select(0, t));
      outputs.push(state[0]);
    }
    return stack(outputs);
  },
  scan(weights: LstmWeights, initial: LstmState, xs: Tensor): Tensor {
    const step = (state: LstmState, x: Tensor): [LstmState, Tensor] => {
      const next = lstmCell(weights, state, x);
      return [next, next[0]];
    };
    return scan(step, initial, xs)[1];
  },
};

function lstm(steps: number, form: keyof typeof LSTM_FORMS): Port {
  return port({
    name: `train an LSTM, ${steps} steps, ${form}`,
    inputs: {
      xs: normal([steps, BATCH, WIDTH]),
      wx: weight([4 * WIDTH, WIDTH]),
      wh: weight([4 * WIDTH, WIDTH]),
      bias: weight([4 * WIDTH], WIDTH),
    },
    ours: ({ xs, ...weights }) => LSTM_FORMS[form](weights, [zeros([BATCH, WIDTH]), zeros([BATCH, WIDTH])], xs),
    pytorch: `
      h = c = torch.zeros(xs.shape[1:])
      outputs = []
      for x in xs:
          i, f, g, o = (F.linear(x, wx, bias) + F.linear(h, wh)).chunk(4, -1)
          c = f.sigmoid() * c + i.sigmoid() * g.tanh()
          h = o.sigmoid() * c.tanh()
          outputs.append(h)
      torch.stack(outputs)`,
  });
}

export const LOOP_PORTS: readonly Port[] = [
  ...[128, 512].flatMap((steps) => [lstm(steps, "loop"), lstm(steps, "scan")]),
  port({
    name: "train a CRF of 20 tags, 128 steps, scan",
    inputs: { emissions: trained(normal([128, BATCH, 20])), transitions: trained(normal([20, 20])) },
    ours({ emissions, transitions }) {
      const step = (scores: Tensor, emission: Tensor): [Tensor, null] => [
        scores.unsqueeze(2).add(transitions).logsumexp(1).add(emission),
        null,
      ];
      return scan(step, emissions.select(0, 0), emissions.slice(0, 1))[0].logsumexp(1);
    },
    pytorch: `
      scores, *rest = emissions
      for emission in rest:
          scores = (scores[:, :, None] + transitions).logsumexp(1) + emission
      scores.logsumexp(1)`,
  }),
  port({
    name: "train select and stack, 256 steps of 32 x 256",
    inputs: { xs: trained(normal([32, 256, 256])) },
    ours({ xs }) {
      const states = [xs.select(1, 0)];
      for (let t = 1; t < xs.shape[1]; t++) states.push(states[t - 1].mul(0.9).add(xs.select(1, t)).tanh());
      return stack(states, 1);
    },
    pytorch: `
      first, *rest = xs.unbind(1)
      states = [first]
      for x in rest:
          states.append((states[-1] * 0.9 + x).tanh())
      torch.stack(states, 1)`,
  }),
  port({
    name: "train slice and concat, 128 chunks of 32 x 256",
    inputs: { x: trained(normal([4096, 256])), w: weight([256, 256]) },
    ours: ({ x, w }) =>
      concat(
        Array.from({ length: 128 }, (_, i) =>
          x
            .slice(0, 32 * i, 32 * (i + 1))
            .linear(w)
            .tanh(),
        ),
      ),
    pytorch: "torch.cat([F.linear(chunk, w).tanh() for chunk in x.split(32)])",
  }),
];
