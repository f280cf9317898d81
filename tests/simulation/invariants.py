"""The four invariants. Each function yields a description of every violation in a run.

Forks may interleave in any order, so there is no single expected outcome. The checks derive from a
program what every uninterrupted run of it has in common.
"""

from dataclasses import dataclass
from itertools import groupby, permutations

from .scenarios import Call, Fork, Inference, Once, Step, Write, get_job_id

TIMEOUT_TOLERANCE = 1.1
"""A cancelled ask waits up to a second for its turn to clean up, if the store is silent."""
LOSSLESS_FAULTS = {"restart", "late_acknowledgement", "store_stall"}
"""The faults that may neither interrupt a tool nor lose the record of a step."""


def list_violations(run):
    if not run.has_finished:
        return ["bounded waits: the work did not end within the time limit"]
    jobs = [JobOutcome(run, job) for job in run.scenario.jobs]
    checks = {
        "invisible suspension": check_invisible_suspension,
        "approvals": check_approvals,
        "accepted messages": check_accepted_messages,
        "reads and waits": check_reads_and_waits,
    }
    return [f"{name}: {text}" for name, check in checks.items() for text in check(run, jobs)]


@dataclass(frozen=True)
class Action:
    """A step that writes its label to the state."""

    step: Step | Call
    predecessors: frozenset[str]
    """The labels that precede it in every run."""
    race_branches: frozenset[tuple[str, str]]
    """The label and branch index of each race that encloses it."""


def list_actions(program, predecessors=frozenset(), race_branches=frozenset()):
    actions = []

    def get_predecessors():
        return predecessors | {action.step.label for action in actions}

    for step in program:
        if isinstance(step, Inference):
            for calls in step.rounds:
                actions += [Action(call, get_predecessors(), race_branches) for call in calls]
        elif isinstance(step, Fork):
            before_fork = get_predecessors()
            for index, branch in enumerate(step.branches):
                own_race = {(step.label, str(index))} if step.kind == "race" else set()
                actions += list_actions(branch, before_fork, race_branches | own_race)
        if isinstance(step, Write | Once | Inference | Fork):
            actions.append(Action(step, get_predecessors(), race_branches))
    return actions


def include_unfinished_turn(export):
    """Add the commit points of a failed ask, which the agent's next turn would start from."""
    if not (turn := export.get("unfinished_turn")):
        return export
    return export | {"messages": export["messages"] + turn["messages"], "state": turn["state"]}


class JobOutcome:
    """What became of one job."""

    def __init__(self, run, job):
        self.job = job
        self.history = history = run.history
        self.export = include_unfinished_turn(run.exports.get(job.key, {}))
        state = self.export.get("state") or {"log": [], "account": {"values": {}}}
        self.agent_log, self.values = state["log"], state["account"]["values"]
        self.log = [label for label in self.agent_log if get_job_id(label) == job.id]
        self.actions = {action.step.label: action for action in list_actions(job.program)}
        self.is_done = f"{job.id}.end" in self.log
        self.is_unreplicated = bool(history.list_events("unreplicated", job.id))
        """A rollback of the store may have lost its records, so its steps may be repeated."""
        self.has_failed_ask = job.delivery.startswith("ask") and any(
            history.list_events("send_failed", job.id)
        )

    @property
    def may_be_duplicated(self):
        """Whether a rollback may have undone the withdrawal of an ask that was then sent again."""
        was_rejected = bool(self.history.list_events("rejected", self.job.id))
        return self.job.delivery == "ask" and was_rejected and self.is_unreplicated

    def list_lost_races(self, action):
        return {race for race in action.race_branches if self.values.get(race[0]) != race[1]}

    def list_results(self, label):
        """Return the distinct results that the program or the model received for a step."""
        return list(dict.fromkeys(self.history.list_values("result", label)))

    def has_unknown_outcome(self, label):
        return any("outcome is unknown" in result for result in self.list_results(label))

    def must_have_written(self, action):
        step = action.step
        if isinstance(step, Call) and (
            step.kind == "denied" or self.has_unknown_outcome(step.label)
        ):
            return False
        lost_races = self.list_lost_races(action)
        if self.is_done and not lost_races:
            return True
        # The end of a tool is a commit point, even in a turn that fails or a branch that loses.
        if isinstance(step, Call) and self.list_results(step.label) and not self.is_unreplicated:
            return True
        return any(
            step.label in later.predecessors and lost_races <= later.race_branches
            for later in map(self.actions.get, self.log)
        )


# 1. Suspension is invisible.


def check_invisible_suspension(run, jobs):
    for key, export in run.exports.items():
        agent_jobs = [outcome for outcome in jobs if outcome.job.key == key]
        if state := include_unfinished_turn(export)["state"]:
            yield from check_state_is_consistent(state, agent_jobs)
        if not export["unfinished_turn"]:  # Its usage is not exported.
            yield from check_usage(run, export["usage"], agent_jobs)
    is_lossless = all(
        event.subject in LOSSLESS_FAULTS for event in run.history.list_events("fault")
    )
    is_lossless &= not any(job.defect == "poison" for job in run.scenario.jobs)
    for outcome in jobs:
        if outcome.may_be_duplicated:
            continue
        yield from check_writes(outcome)
        yield from check_conversation(outcome)
        if not outcome.is_unreplicated:
            yield from check_results(outcome)
            yield from check_effects(outcome, is_lossless and not outcome.has_failed_ask)
    key_owners = {}
    for event in run.history.list_events("idempotency_key"):
        if key_owners.setdefault(event.value, event.subject) != event.subject:
            yield f"{event.subject} has the idempotency key of {key_owners[event.value]}"


def check_state_is_consistent(state, jobs):
    log, account = state["log"], state["account"]
    if account["log"] != log or account["values"].keys() != set(log):
        yield f"the writes through a held reference are {account}, and the others are {log}"
    if state["write_count"] != len(log):
        yield f"write_count is {state['write_count']} after {len(log)} writes"
    if log and state["last_label"] != log[-1]:
        yield f"last_label is {state['last_label']} after the writes {log}"
    job_ids = [job_id for job_id, _ in groupby(log, get_job_id)]
    if len(job_ids) != len(set(job_ids)):
        yield f"turns overlap in {log}"
    expected = [each.job.id for each in jobs if each.job.needs_new_version and each.is_done]
    if sorted(state.get("new_job_ids", [])) != expected:
        yield f"the new version's field is {state.get('new_job_ids')}, expected {expected}"


def check_writes(outcome):
    log = outcome.log
    for label, action in outcome.actions.items():
        if log.count(label) > 1:
            yield f"the write {label} is doubled"
        elif label not in log:
            if outcome.must_have_written(action):
                yield f"the write {label} is lost"
        elif late_labels := action.predecessors.intersection(log[log.index(label) :]):
            yield f"the write {label} precedes {sorted(late_labels)}"


def check_conversation(outcome):
    expected = []
    for step in outcome.job.program:
        if isinstance(step, Inference):
            expected.append(("user", step.label))
            for calls in step.rounds:
                expected.append(("assistant", calls[0].label))
                expected += [("tool", call.label) for call in calls]
            expected.append(("assistant", step.label))
    actual = []
    for message in outcome.export.get("messages", []):
        role, text = message["role"], message.get("content", "")
        call_id = message.get("tool_call_id") or message.get("tool_calls", [{}])[0].get("id")
        label = call_id or text.split()[0].partition("#")[0]
        if get_job_id(label) == outcome.job.id:
            actual.append((role, label))
            if role != "user" and "#" in text and outcome.values.get(label) != text:
                yield f"the message {text!r} has {outcome.values.get(label)!r} in the state"
    if actual != (expected if outcome.is_done else expected[: len(actual)]):
        yield f"the conversation is {actual}, expected {expected}"


def check_results(outcome):
    """A step has one result, which is its own and agrees with the state."""
    for label, action in outcome.actions.items():
        step, results = action.step, outcome.list_results(label)
        values = [result for result in results if "#" in result]
        if any(not value.startswith(f"{label}#") for value in values):
            yield f"{label} received the result of another step: {results}"
        # A model call is made again if its input changed, or if a failed ask left no record.
        if isinstance(step, Inference) and (
            outcome.has_failed_ask or (not step.rounds and has_varying_input(outcome))
        ):
            continue
        if len(results) > 1:
            yield f"{label} has several results: {results}"
        elif values and outcome.values.get(label, values[0]) != values[0]:
            yield f"{label} returned {values[0]}, and the state has {outcome.values[label]}"
    for answer in outcome.history.list_values("answered", outcome.job.id):
        if outcome.agent_log[answer - 1 : answer] != [f"{outcome.job.id}.end"]:
            yield f"the answer to {outcome.job.id} is {answer}, and the log is {outcome.agent_log}"


def has_varying_input(outcome):
    return any(getattr(each.step, "has_timestamp", False) for each in outcome.actions.values())


def check_effects(outcome, is_lossless):
    history = outcome.history
    for label, action in outcome.actions.items():
        step, effects = action.step, history.list_values("effect", label)
        if any(sender != outcome.job.id for _, sender in effects):
            yield f"{label} ran in the context of another sender: {effects}"
        if len(set(history.list_values("idempotency_key", label))) > 1:
            yield f"the idempotency key of {label} changed"
        if not isinstance(step, Call):
            continue
        if len(effects) > 1 and step.kind != "idempotent":
            yield f"the tool call {label} ran {len(effects)} times"
        if outcome.has_unknown_outcome(label) and (is_lossless or step.kind == "idempotent"):
            yield f"the tool call {label} has an unknown outcome without a cause"


def check_usage(run, usage, jobs):
    """Every call that contributed to the state is counted, and none that was never made."""
    minimum = maximum = 0
    for outcome in jobs:
        for label, action in outcome.actions.items():
            if isinstance(action.step, Inference):
                minimum += (len(action.step.rounds) + 1) * (label in outcome.log)
                maximum += len(run.history.list_events("model_request", label))
    if not minimum <= usage["calls"] <= maximum:
        yield f"the usage has {usage['calls']} calls, expected {minimum} to {maximum}"


# 2. What was approved is what runs, once, or the approver is told why not.


def check_approvals(run, jobs):
    history = run.history
    for outcome in jobs:
        for label, action in outcome.actions.items():
            if getattr(action.step, "kind", None) not in ("approved", "denied"):
                continue
            tokens = [token for token, _ in history.list_values("effect", label)]
            if not set(tokens) <= set(history.list_values("approve_sent", label)):
                yield f"{label} ran with {tokens}, which was not approved"
            if outcome.is_unreplicated:
                continue
            if "Diverged" in history.list_values("decision_failed", label):
                yield f"the replay for {label} diverged, although the program is repeatable"
            # The program itself cancels a race's loser, and a failed ask is reported to its asker.
            is_cancelled = outcome.list_lost_races(action) or (
                outcome.has_failed_ask and not outcome.is_done
            )
            if not (is_cancelled or outcome.has_unknown_outcome(label)):
                for token in set(history.list_values("approve_confirmed", label)) - set(tokens):
                    yield f"{label} was approved with {token}, and never ran"


# 3. An accepted message is answered or visible.


def check_accepted_messages(run, jobs):
    history = run.history
    for outcome in jobs:
        job = outcome.job
        errors = history.list_values("dead_letter", job.id)
        # An asker's own failure is not an accepted message's.
        if errors and not (job.defect or outcome.is_unreplicated or outcome.has_failed_ask):
            yield f"{job.id} is a dead letter through no fault of its own: {errors}"
        if errors and job.delivery.startswith("tell") and not was_logged(run, job):
            yield f"the dead letter {job.id} was not logged"
        if is_acknowledged(history, job) and not (outcome.is_done or (errors and not job.defect)):
            yield f"{job.id} was acknowledged, and is neither done nor a dead letter"
        for error in history.list_values("final_error", job.id):
            if not (outcome.is_unreplicated or was_superseded(history, outcome, jobs)):
                yield f"{job.id} cannot be resumed: {error}"
    for earlier, later in permutations(jobs, 2):
        if was_overtaken(history, earlier, later):
            yield f"{later.job.id} ran before {earlier.job.id}, which was accepted first"


def is_acknowledged(history, job):
    """Return whether the sender was told of a commit that no rollback has undone."""
    lost_ranges = [range(e.value, e.index) for e in history.list_events("unreplicated", job.id)]
    first_index = history.list_events("sent", job.id)[0].index
    return any(
        not any(first_index < lost.stop and event.index >= lost.start for lost in lost_ranges)
        for event in history.list_events("accepted", job.id)
        + history.list_events("answered", job.id)
    )


def was_logged(run, job):
    return any("dead letter" in line and f"Agent:{job.key}" in line for line in run.log_lines)


def was_superseded(history, outcome, jobs):
    """Return whether the agent began another turn after this ask, which makes its failure final."""
    starts = history.list_events("started", outcome.job.id)
    return outcome.job.delivery == "ask_with_id" and any(
        starts and event.index > starts[0].index
        for other in jobs
        if other is not outcome and other.job.key == outcome.job.key
        for event in history.list_events("started", other.job.id)
    )


def was_overtaken(history, earlier, later):
    accepted = history.list_events("accepted", earlier.job.id)
    if not (accepted and earlier.log and later.log) or earlier.job.key != later.job.key:
        return False
    log = earlier.agent_log
    return (
        not earlier.job.defect
        and accepted[0].index < history.list_events("sent", later.job.id)[0].index
        and log.index(later.log[0]) < log.index(earlier.log[0])
    )


# 4. Reads change nothing, and every wait has a bound.


def check_reads_and_waits(run, jobs):
    for event in run.history.list_events("timeout_exceeded"):
        if event.value > TIMEOUT_TOLERANCE:
            yield f"{event.subject} returned {event.value:.2f} s after its timeout"
    for key, before in run.exports.items():
        # A crash before a new agent's first write leaves an empty row, which any turn deletes.
        is_empty = not any(
            before[part] for part in ("state", "unfinished_turn", "mail", "answered")
        )
        if (after := run.exports_after_reads[key]) != before and not (is_empty and after is None):
            yield f"reads changed the store from {before} to {after}"
    for key, messages, log in run.views:
        export = include_unfinished_turn(run.exports[key])
        stored_texts = [message.get("content", "") for message in export["messages"]]
        stored_log = export["state"]["log"] if export["state"] else []
        texts = [message.text for message in messages]
        if export["unfinished_turn"]:  # A read may omit its running tool calls, as it may resume.
            del stored_texts[max(len(texts), len(run.exports[key]["messages"])) :]
        if texts != stored_texts or log != stored_log:
            yield f"a process reads {messages} and {log}, and the store has {export}"
