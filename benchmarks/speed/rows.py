"""The benchmark cases, one for each row of the report."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from sennit.adapters.ray.loopback import get_unavailable_reason

from .contenders.stored_jobs import MESSAGE_BYTES
from .contenders.trial import Metric
from .harness.case import BASELINE_NAME, BenchmarkCase, Library, Subject, Target

SENNIT_ACTORS = Library("Sennit", "sennit_actors")
SENNIT_CLUSTER = Library("Sennit", "cluster", get_unavailable_reason=get_unavailable_reason)
SENNIT_HTTP = Library("Sennit", "sennit_http")
SENNIT_SERVING = Library("Sennit", "serving")
SENNIT_SIMULATED = Library("Sennit", "sennit_simulated")
SENNIT_STORED = Library("Sennit", "sennit_stored")
BASELINE_ACTORS = Library(BASELINE_NAME, "baseline_actors")
BASELINE_HTTP = Library(BASELINE_NAME, "baseline_http")

_OPENAI_SDK = "openai", "aiohttp"
AGNO = Library("Agno", "peers.agno", ("agno", *_OPENAI_SDK))
AUTOGEN = Library("AutoGen", "peers.autogen", ("autogen-core",))
CASTY = Library("casty", "peers.casty", ("casty",))
LANGGRAPH = Library("LangGraph", "peers.langgraph", ("langgraph", "langchain-openai", *_OPENAI_SDK))
LANGGRAPH_STORED = Library(
    "LangGraph", "peers.langgraph_stored", ("langgraph", "langgraph-checkpoint-sqlite")
)
MIXTURE_LLM = Library("mixture-llm", "peers.mixture_llm", ("mixture-llm", "aiohttp", "msgspec"))
OPENAI = Library("openai SDK", "peers.openai", _OPENAI_SDK)
OPENAI_AGENTS = Library("OpenAI Agents", "peers.openai_agents", ("openai-agents",))
PYDANTIC_AI = Library("Pydantic AI", "peers.pydantic_ai", ("pydantic-ai-slim", *_OPENAI_SDK))
PYKKA = Library("Pykka", "peers.pykka", ("pykka",))
STRANDS_AGENTS = Library("Strands Agents", "peers.strands", ("strands-agents", *_OPENAI_SDK))
XOSCAR = Library("xoscar", "peers.xoscar", ("xoscar",))

BASELINE = (BASELINE_NAME,)
MAX_GROWTH_RATIO = 1.5
"""The maximum ratio of unit costs at ten times the size. Linear growth is 1, and quadratic 10."""

_ASK_SUBJECTS = [
    SENNIT_ACTORS("set_up_ask"),
    BASELINE_ACTORS("set_up_ask"),
    XOSCAR("set_up_ask"),
    CASTY("set_up_ask", iterations=1_500),
    PYKKA("set_up_ask", iterations=1_500),
    AUTOGEN("set_up_ask", iterations=200),
]
_TELL_SUBJECTS = [
    library("set_up_tell") for library in (SENNIT_ACTORS, BASELINE_ACTORS, XOSCAR, CASTY, PYKKA)
]
_FORK_OPTIONS = {"iterations": 1, "history_length": 200, "branch_count": 200}
_STREAM_OPTIONS = {"iterations": 15, "chunk_count": 500}

_ACTOR_CASES = [
    BenchmarkCase(
        "ask",
        "ask, `def` handler",
        "jobs:measure_ask",
        {"iterations": 5_000},
        _ASK_SUBJECTS,
        Target(1 / 2, ("xoscar", "casty", "Pykka", "AutoGen")),
    ),
    BenchmarkCase(
        "ask-async",
        "ask, `async def` handler",
        "jobs:measure_ask",
        {"iterations": 5_000, "async_handler": True},
        _ASK_SUBJECTS,
        Target(1 / 2, ("casty", "Pykka", "AutoGen")),
    ),
    BenchmarkCase(
        "tell",
        "tell, `def` handler",
        "jobs:measure_tell",
        {"iterations": 5_000},
        _TELL_SUBJECTS,
        Target(1 / 2, ("xoscar", "casty", "Pykka")),
    ),
    BenchmarkCase(
        "tell-async",
        "tell, `async def` handler",
        "jobs:measure_tell",
        {"iterations": 5_000, "async_handler": True},
        _TELL_SUBJECTS,
    ),
    BenchmarkCase(
        "spawn",
        "spawn, then one ask",
        "jobs:measure_spawn",
        {"iterations": 2_000},
        [
            SENNIT_ACTORS("set_up_spawn"),
            BASELINE_ACTORS("set_up_spawn"),
            XOSCAR("set_up_spawn", iterations=500),
            CASTY("set_up_spawn"),
            AUTOGEN("set_up_spawn", iterations=300),
        ],
        Target(1 / 5, ("xoscar", "casty", "AutoGen")),
    ),
    BenchmarkCase(
        "idle-actor",
        "memory of an idle actor",
        "jobs:measure_spawn",
        {"iterations": 5_000},
        [
            SENNIT_ACTORS("set_up_spawn"),
            BASELINE_ACTORS("set_up_spawn"),
            XOSCAR("set_up_spawn"),
            AUTOGEN("set_up_spawn", iterations=2_000),
        ],
        Target(320),
        metric="retained",
    ),
]

_STRAND_CASES = [
    BenchmarkCase(
        "call",
        "turn over HTTP, 64 in flight",
        "jobs:measure_call",
        {"iterations": 384},
        [
            SENNIT_HTTP("set_up_call"),
            BASELINE_HTTP("set_up_call"),
            OPENAI("set_up_call", iterations=128),
            AGNO("set_up_call", iterations=128),
            LANGGRAPH("set_up_call", iterations=64),
            PYDANTIC_AI("set_up_call", iterations=64),
        ],
        Target(1.35, BASELINE),
    ),
    BenchmarkCase(
        "fork",
        "branch, of 200 from 200 messages",
        "jobs:measure_fork",
        _FORK_OPTIONS,
        [
            SENNIT_HTTP("set_up_fork"),
            BASELINE_HTTP("set_up_fork"),
            OPENAI("set_up_fork", branch_count=30),
            AGNO("set_up_fork", branch_count=10),
        ],
        Target(1.1, BASELINE),
        model="count",
    ),
    BenchmarkCase(
        "mixture",
        "mixture of 6 + 6 + 6 + 1 calls",
        "jobs:measure_mixture",
        {"iterations": 12},
        [
            SENNIT_HTTP("set_up_mixture"),
            BASELINE_HTTP("set_up_mixture"),
            MIXTURE_LLM("set_up_mixture"),
            LANGGRAPH("set_up_mixture", iterations=3),
        ],
        Target(1.35, BASELINE),
    ),
    BenchmarkCase(
        "stream",
        "chunk, of 500",
        "jobs:measure_stream",
        _STREAM_OPTIONS,
        [
            SENNIT_HTTP("set_up_stream"),
            BASELINE_HTTP("set_up_stream"),
            OPENAI("set_up_stream", iterations=4),
            STRANDS_AGENTS("set_up_stream", iterations=2),
        ],
        Target(1.5, BASELINE),
        model="words",
    ),
    BenchmarkCase(
        "import",
        "start, import and first call",
        "jobs:measure_startup",
        {"iterations": 1},
        [library("set_up_call") for library in (SENNIT_HTTP, BASELINE_HTTP, OPENAI, AGNO)],
        Target(1 / 2, ("openai SDK",)),
        metric="process",
        is_slow=True,
    ),
]

_AGENT_CASES = [
    BenchmarkCase(
        "agent",
        "agent's turn over HTTP",
        "jobs:measure_call",
        {"iterations": 384},
        [SENNIT_HTTP("set_up_agent_turn"), BASELINE_HTTP("set_up_call")],
        Target(1.5, BASELINE),
    ),
    BenchmarkCase(
        "agent-tool",
        "agent's turn with a tool call",
        "jobs:measure_call",
        {"iterations": 192, "requests_per_turn": 2},
        [
            SENNIT_HTTP("set_up_agent_turn"),
            BASELINE_HTTP("set_up_two_calls"),
            AGNO("set_up_call", iterations=64),
        ],
        Target(1.5, BASELINE),
        model="tool",
    ),
    BenchmarkCase(
        "idle-agent",
        "memory of an idle agent, of 100,000",
        "jobs:measure_activation",
        {"iterations": 100_000},
        [SENNIT_HTTP("set_up_activation"), BASELINE_ACTORS("set_up_activation")],
        Target(100e6 / 100_000),
        metric="retained",
    ),
    BenchmarkCase(
        "idle-agent-chat",
        "memory of an idle agent after a chat over HTTP",
        "jobs:measure_keyed_chat",
        {"iterations": 2_000},
        [SENNIT_HTTP("set_up_keyed_chat"), BASELINE_HTTP("set_up_keyed_chat")],
        metric="retained",
    ),
]

_PROTOCOL_CASES = [
    BenchmarkCase(
        f"{workload}-{suffix}",
        f"{protocol}: {unit}",
        f"jobs:measure_{workload}",
        {**options, "protocol": protocol},
        [SENNIT_HTTP(f"set_up_{workload}"), BASELINE_HTTP(f"set_up_{workload}")],
        Target(1.5, BASELINE),
        model=model,
    )
    for suffix, protocol in (
        ("responses", "OpenAIResponses"),
        ("anthropic", "Anthropic"),
        ("gemini", "Gemini"),
    )
    for workload, unit, model, options in (
        ("call", "turn", "plain", {"iterations": 384}),
        ("stream", "chunk", "words", _STREAM_OPTIONS),
    )
]

_STORAGE_CASES = [
    BenchmarkCase(
        "stored-turn",
        "stored turn, 64 conversations, by the wall clock",
        "stored_jobs:measure_turn_time",
        {"iterations": 640},
        [
            SENNIT_STORED("set_up_chat"),
            OPENAI_AGENTS("set_up_chat", iterations=256),
            LANGGRAPH_STORED("set_up_chat", iterations=256),
        ],
        Target(1 / 10, ("OpenAI Agents", "LangGraph")),
        is_slow=True,
    ),
    BenchmarkCase(
        "stored-bytes",
        f"disk for each message of {MESSAGE_BYTES} bytes, after 400 turns",
        "stored_jobs:measure_disk_usage",
        {"iterations": 1, "turn_count": 400},
        [library("set_up_chat") for library in (SENNIT_STORED, OPENAI_AGENTS, LANGGRAPH_STORED)],
        Target(1.5 * MESSAGE_BYTES),
        metric="retained",
    ),
    BenchmarkCase(
        "stored-memory",
        "memory in all, after a turn of each of 20,000 stored agents",
        "stored_jobs:measure_memory_usage",
        {"iterations": 20_000},
        [SENNIT_STORED("set_up_chat"), SENNIT_STORED("set_up_chat", "of 2,000", iterations=2_000)],
        Target(1.2, ("of 2,000",)),
        metric="retained",
    ),
]

_SERVING_CASES = [
    BenchmarkCase(
        "serve",
        "serving one proxied call, 64 in flight",
        "serving:measure_calls",
        {"iterations": 384},
        [
            SENNIT_SERVING("set_up_server"),
            SENNIT_SERVING("set_up_direct_calls", BASELINE_NAME),
            SENNIT_SERVING("set_up_minimal_proxy", "bare proxy"),
        ],
        Target(2.5, BASELINE),
    ),
    BenchmarkCase(
        "trace",
        "mixture of 19 calls, with its trace recorded",
        "jobs:measure_mixture",
        {"iterations": 12},
        [SENNIT_SERVING("set_up_traced_mixture"), SENNIT_HTTP("set_up_mixture", "untraced")],
        Target(1.15, ("untraced",)),
    ),
]

_RAY_SUBJECTS = [
    SENNIT_CLUSTER("set_up_ray_runtime", worker_count=1),
    SENNIT_CLUSTER("set_up_ray_runtime", "two workers", worker_count=2),
]
_RAY_CASES = [
    BenchmarkCase(
        "ray",
        "ask to one worker on Ray, 1,000 in flight, by the clock",
        "cluster:measure_asks",
        {"iterations": 20_000, "summand_count": 0},
        [*_RAY_SUBJECTS, SENNIT_CLUSTER("set_up_ray_actor", "a Ray call each", iterations=4_000)],
        Target(0.2, ("a Ray call each",)),
        metric="wall",
    ),
    BenchmarkCase(
        "ray-work",
        "the same, when each turn computes",
        "cluster:measure_asks",
        {"iterations": 3_000, "summand_count": 30_000},
        _RAY_SUBJECTS,
        metric="wall",
    ),
]

_TAIL_LATENCY_SUBJECTS = [
    SENNIT_SIMULATED("set_up_tail_latency", hedge=1.5),
    MIXTURE_LLM("set_up_tail_latency"),
    SENNIT_SIMULATED("set_up_tail_latency", "Sennit, quorum of 4", quorum=4),
]
_SIMULATION_CASES = [
    BenchmarkCase(
        "sim-cache",
        "simulation: input cost of 100 branches from 8,000 tokens",
        "simulated_jobs:measure_input_cost",
        {"iterations": 100},
        [
            SENNIT_SIMULATED("set_up_input_cost"),
            SENNIT_SIMULATED("set_up_input_cost", "unmarked", cache=False),
        ],
        Target(0.13, ("unmarked",)),
        metric="cost",
    ),
    BenchmarkCase(
        "sim-hedge-p95",
        "simulation: p95 latency of a hedged 6 + 6 + 1 mixture",
        "simulated_jobs:measure_tail_latency",
        {"iterations": 2_000},
        _TAIL_LATENCY_SUBJECTS,
        Target(1 / 2, ("mixture-llm",)),
        metric="p95",
    ),
    BenchmarkCase(
        "sim-hedge-requests",
        "simulation: requests of that mixture",
        "simulated_jobs:measure_tail_latency",
        {"iterations": 2_000},
        _TAIL_LATENCY_SUBJECTS,
        Target(1.1, ("mixture-llm",)),
        metric="requests",
    ),
]


def _create_growth_cases(
    name: str,
    unit: str,
    library: Library,
    workload: str,
    options: dict[str, int],
    size_option: str,
    model: str = "plain",
) -> list[BenchmarkCase]:
    """Compare time and memory for each `unit` at `options[size_option]` and ten times that size."""
    setup_function, size = f"set_up_{workload}", options[size_option]
    label = f"at {size:,}"
    # Scale `iterations` so that rounds have equal duration, because the minimum of shorter rounds
    # is biased low. If `size_option` is `iterations`, the size takes precedence.
    scaled_options = {"iterations": options["iterations"] * 10, size_option: size}
    variants: list[tuple[str, Metric, Subject]] = [
        ("time", "cpu", library(setup_function, label, **scaled_options)),
        ("memory", "peak", library(setup_function, label, **{size_option: size})),
    ]
    return [
        BenchmarkCase(
            f"growth-{name}-{resource}",
            f"growth: {resource} for each {unit}, of {size * 10:,}",
            f"jobs:measure_{workload}",
            {**options, size_option: size * 10},
            [library(setup_function), reference],
            Target(MAX_GROWTH_RATIO, (label,)),
            metric=metric,
            model=model,
        )
        for resource, metric, reference in variants
    ]


_GROWTH_CASES = [
    BenchmarkCase(
        "growth-history-fork",
        "growth: fork from 20,000 messages",
        "jobs:measure_history_fork",
        {"iterations": 500, "history_length": 20_000},
        [
            SENNIT_HTTP("set_up_history_fork"),
            SENNIT_HTTP("set_up_history_fork", "from 2", history_length=2),
        ],
        Target(MAX_GROWTH_RATIO, ("from 2",)),
    ),
    BenchmarkCase(
        "growth-history-turn",
        "growth: turn after 1,000 messages",
        "jobs:measure_history_turn",
        {"iterations": 40, "history_length": 1_000},
        [SENNIT_HTTP("set_up_history_turn"), BASELINE_HTTP("set_up_history_turn")],
        Target(1, BASELINE),
        model="count",
    ),
    *_create_growth_cases(
        "actors", "actor", SENNIT_ACTORS, "spawn", {"iterations": 10_000}, "iterations"
    ),
    *_create_growth_cases(
        "branches", "branch", SENNIT_HTTP, "fork", _FORK_OPTIONS, "branch_count", "count"
    ),
    *_create_growth_cases(
        "chunks",
        "chunk",
        SENNIT_HTTP,
        "stream",
        {"iterations": 3, "chunk_count": 500},
        "chunk_count",
        "words",
    ),
]

CASES = [
    *_ACTOR_CASES,
    *_STRAND_CASES,
    *_AGENT_CASES,
    *_PROTOCOL_CASES,
    *_STORAGE_CASES,
    *_SERVING_CASES,
    *_RAY_CASES,
    *_SIMULATION_CASES,
    *_GROWTH_CASES,
]


def select_cases(patterns: Sequence[str]) -> list[BenchmarkCase]:
    """Select cases by name.

    Args:
        patterns: Names or glob patterns, such as `ask` or `growth-*`.

    Returns:
        The cases that match any pattern, in report order, or all cases if `patterns` is empty.

    Raises:
        ValueError: A pattern matches no case.
    """
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in CASES):
            names = ", ".join(case.name for case in CASES)
            raise ValueError(f"No row matches {pattern!r}. Choose from: {names}.")
    patterns = patterns or ["*"]
    return [case for case in CASES if any(fnmatchcase(case.name, pattern) for pattern in patterns)]
