"""Generates a scenario from a seed: agent programs, how they are sent, and the faults.

Each seed enables a random subset of the features and faults. Small subsets produce the long runs of
one feature that uniform sampling almost never does.
"""

from dataclasses import dataclass
from itertools import count
from random import Random

LEAF_KINDS = ("write", "delay", "once", "inference")
FORK_KINDS = ("all", "spawn", "race", "gather")
TOOL_KINDS = ("plain", "idempotent", "approved", "denied")
DELIVERIES = ("tell", "tell_with_id", "ask", "ask_with_id")
FAULT_KINDS = (
    "crash",
    "restart",
    "store_error",
    "late_acknowledgement",
    "lost_acknowledgement",
    "store_stall",
    "process_stall",
    "rollback",
    "provider_outage",
)
MAX_FAULT_COUNT = 3
"""Fewer than the number of crashes after which a message fails with `GaveUp`."""
MAX_FORK_DEPTH = 2


@dataclass(frozen=True)
class Write:
    """Ordinary code changes `state`."""

    label: str


@dataclass(frozen=True)
class Delay:
    """An unrecorded sleep, whose duration differs in each attempt."""


@dataclass(frozen=True)
class Once:
    """An `L.once` that changes `state` and returns a value that differs in each execution."""

    label: str
    is_lambda: bool


@dataclass(frozen=True)
class Call:
    """The model calls a tool, which has an external effect and changes `state`."""

    label: str
    kind: str


@dataclass(frozen=True)
class Inference:
    """A prompt and its reply. The calls of each round run in parallel."""

    label: str
    rounds: tuple[tuple[Call, ...], ...]
    has_timestamp: bool


@dataclass(frozen=True)
class Fork:
    label: str
    kind: str
    branches: tuple[Program, ...]


type Step = Write | Delay | Once | Inference | Fork
type Program = tuple[Step, ...]


@dataclass(frozen=True)
class Job:
    """One message to an agent. Each label in its program starts with its ID and a period."""

    id: str
    key: str
    program: Program
    delivery: str
    send_time: float
    first_timeout: float | None
    """The sender's timeout for its first attempt."""
    needs_new_version: bool
    defect: str | None
    """Until the defect is fixed, the handler raises ("error") or kills its process ("poison")."""


@dataclass(frozen=True)
class Fault:
    kind: str
    commit_index: int
    """It begins at this commit, in the process that makes it."""
    duration: float


@dataclass(frozen=True)
class Scenario:
    seed: int
    jobs: tuple[Job, ...]
    faults: tuple[Fault, ...]
    worker_versions: tuple[int, ...]
    has_client_process: bool
    """There is also a runtime with `worker=False`."""
    store_options: dict[str, float]

    @property
    def keys(self):
        return sorted({job.key for job in self.jobs})


def generate_scenario(seed):
    random = Random(seed)
    generator = ProgramGenerator(random)
    deliveries, keys = choose_subset(random, DELIVERIES), "ab"[: random.randint(1, 2)]
    versions = random.choice([(2,), (2, 2), (2, 2), (2, 1), (2, 1, 1)])
    jobs = []
    for index in range(random.choice([1, 1, 2, 2, 3])):
        delivery = random.choice(deliveries)
        can_have_defect = delivery.startswith("tell") and not any(job.defect for job in jobs)
        has_defect = can_have_defect and random.random() < 0.06
        jobs.append(
            Job(
                id=f"job{index}",
                key=random.choice(keys),
                program=generator.generate_program(f"job{index}"),
                delivery=delivery,
                send_time=random.choice([0, random.random()]),
                first_timeout=random.random() if random.random() < 0.1 else None,
                needs_new_version=random.random() < 0.3,
                defect=random.choice(["error", "error", "poison"]) if has_defect else None,
            )
        )
    fault_kinds = choose_subset(random, FAULT_KINDS, probability=0.25)
    # The neighbours of a poison message are already interrupted by its crashes.
    max_fault_count = 1 if any(job.defect == "poison" for job in jobs) else MAX_FAULT_COUNT
    commit_count = 2 * len(jobs) + generator.label_count  # An estimate.
    faults = [
        generate_fault(random, random.choice(fault_kinds), commit_count)
        for _ in range(random.randint(0, max_fault_count))
    ]
    # Short leases make a run cheap. `idle` and `resident` cause the evictions.
    store_options = random.choice([{}, {"idle": 1}, {"resident": 0}])
    if random.random() < 0.97:
        store_options["lease"] = 2
    return Scenario(
        seed, tuple(jobs), tuple(faults), versions, random.random() < 0.2, store_options
    )


def generate_fault(random, kind, commit_count):
    # An acknowledgement that takes longer than the lease is a process stall.
    durations = [0.01, 0.3] if kind == "late_acknowledgement" else [0.01, 0.3, 3]
    duration = random.choice(durations) * random.uniform(0.5, 1.5)
    return Fault(kind, random.randint(1, commit_count), duration)


def choose_subset(random, items, probability=0.6):
    """Return a subset that is not empty."""
    return [item for item in items if random.random() < probability] or [random.choice(items)]


class ProgramGenerator:
    def __init__(self, random):
        self.random = random
        self.step_kinds = [*choose_subset(random, LEAF_KINDS + FORK_KINDS), "inference"]
        self.tool_kinds = choose_subset(random, TOOL_KINDS)
        self.has_timestamps = random.random() < 0.3
        self.label_count = 0
        self.target_label_count = 0

    @property
    def is_large_enough(self):
        return self.label_count >= self.target_label_count

    def generate_program(self, job_id):
        """Return a program that ends with the write `<job_id>.end`."""
        self.job_id, self.label_numbers = job_id, count()
        self.target_label_count = self.label_count + self.random.choice([1, 2, 3, 6, 12])
        return (*self.generate_steps(depth=0), Write(f"{job_id}.end"))

    def generate_steps(self, depth):
        steps = [self.generate_step(depth)]
        while len(steps) < 3 and not self.is_large_enough and self.random.random() < 0.6:
            steps.append(self.generate_step(depth))
        return tuple(steps)

    def generate_step(self, depth):
        random = self.random
        kind = random.choice(self.step_kinds)
        if kind in FORK_KINDS and (depth == MAX_FORK_DEPTH or self.is_large_enough):
            kind = random.choice(LEAF_KINDS)
        match kind:
            case "write":
                return Write(self.create_label())
            case "delay":
                return Delay()
            case "once":
                return Once(self.create_label(), is_lambda=random.random() < 0.5)
            case "inference":
                rounds = [self.generate_calls() for _ in range(random.choice([0, 0, 1, 1, 1, 2]))]
                has_timestamp = self.has_timestamps and random.random() < 0.5
                return Inference(self.create_label(), tuple(rounds), has_timestamp)
        branches = [self.generate_steps(depth + 1) for _ in range(2)]
        return Fork(self.create_label(), kind, tuple(branches))

    def generate_calls(self):
        kinds = self.random.choices(self.tool_kinds, k=self.random.choice([1, 1, 2]))
        return tuple(Call(self.create_label(), kind) for kind in kinds)

    def create_label(self):
        self.label_count += 1
        return f"{self.job_id}.{next(self.label_numbers)}"


def walk_steps(program):
    """Yield every step and tool call of a program."""
    for step in program:
        yield step
        if isinstance(step, Inference):
            for calls in step.rounds:
                yield from calls
        elif isinstance(step, Fork):
            for branch in step.branches:
                yield from walk_steps(branch)


def get_job_id(label):
    return label.partition(".")[0]
