import type { Call, Pointer, Work } from "../../../kernels/task.js";

export interface Stage {
  readonly work: Work;
  /** Starts only when all earlier stages are done. Otherwise it may overlap the stages since the last barrier. */
  readonly barrier: boolean;
}

/** A task, with its work's places. */
export interface StagedTask {
  readonly stage: number;
  readonly calls: readonly Call[];
  readonly places: readonly Pointer[] | undefined;
}

/** What a thread claims: one task, or a few small ones in a row. */
export interface Ticket {
  /** How many tickets must be done before this one starts. */
  readonly waitFor: number;
  readonly tasks: StagedTask[];
  cost: number;
  /** On the first ticket after a barrier: how many threads are worth having awake until the next. Otherwise 0. */
  crew: number;
}

export interface Schedule {
  readonly tickets: readonly Ticket[];
  /** The job can be aborted until this ticket is claimed. It is the ticket count where nothing commits. */
  readonly commit: number;
  /** The largest crew; 1 for a job that the caller should do alone. */
  readonly crew: number;
}

// Costs are in nanoseconds.
const LARGEST_MERGE = 10_000;
/** Sharing a job must save more than publishing it and waking a helper cost. */
const SMALLEST_SAVING = 10_000;
/** Waking more threads than there are cores only costs, so each needs this much work to hide that. */
const WORK_PER_SURPLUS_THREAD = 200_000;

function issueTickets(stages: readonly Stage[], commitFrom: number): Pick<Schedule, "tickets" | "commit"> {
  const tickets: Ticket[] = [];
  let commit: number | undefined;
  let waitFor = 0;
  let barrier = false;
  /** The last ticket, if a further stage may join it. */
  let open: Ticket | undefined;

  for (let stage = 0; stage < stages.length; stage++) {
    const { tasks, bases: places } = stages[stage].work;
    if (stage === commitFrom) {
      commit = tickets.length;
      open = undefined;
    }
    barrier ||= stages[stage].barrier || stage === commitFrom;
    if (tasks.length === 0) continue;

    const { calls, cost } = tasks[0];
    const isSingle = tasks.length === 1;
    // Order within a ticket stands in for a barrier only if no other ticket can overlap it.
    const isOrdered = !barrier || open?.waitFor === tickets.length - 1;
    if (barrier) waitFor = tickets.length;
    barrier = false;
    if (open && isSingle && isOrdered && open.cost + cost <= LARGEST_MERGE) {
      open.tasks.push({ stage, calls, places });
      open.cost += cost;
      continue;
    }
    for (const task of tasks) {
      tickets.push({ waitFor, tasks: [{ stage, calls: task.calls, places }], cost: task.cost, crew: 0 });
    }
    open = isSingle ? tickets.at(-1) : undefined;
  }
  return { tickets, commit: commit ?? tickets.length };
}

/** Lays stages out as one sequence of tickets. Running those in order on one thread is always right. */
export function schedule(stages: readonly Stage[], threads: number, cores: number, commitFrom = -1): Schedule {
  const { tickets, commit } = issueTickets(stages, commitFrom);
  let largestCrew = 1;
  let saving = 0;
  for (let start = 0, end = 0; start < tickets.length; start = end) {
    let total = 0;
    let longest = 0;
    for (; tickets[end]?.waitFor === tickets[start].waitFor; end++) {
      total += tickets[end].cost;
      longest = Math.max(longest, tickets[end].cost);
    }
    const crew = Math.min(threads, end - start, Math.max(cores, Math.floor(total / WORK_PER_SURPLUS_THREAD)));
    if (crew > 1) tickets[start].crew = crew;
    largestCrew = Math.max(largestCrew, crew);
    saving += total - Math.max(longest, total / crew);
  }
  return { tickets, commit, crew: saving >= SMALLEST_SAVING ? largestCrew : 1 };
}
