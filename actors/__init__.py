"""Conversations as actors: messages, the model interface, strands, agents and pipelines."""

from sennit.runtime.lowlevel import GaveUp

from . import runes as L
from .accounting.budget import Budget
from .agents.agent import Agent
from .awaitables import Definition, Rune
from .content.conversation import Conversation
from .content.messages import Image, Message, ToolCall
from .content.usage import Price, Usage
from .errors import (
    AuthError,
    BadRequest,
    BrokenReply,
    BudgetExceeded,
    ContextOverflow,
    InvalidOutput,
    ModelError,
    ModelTimeout,
    NoOutput,
    QuotaExceeded,
    RateLimited,
    Refused,
    StrandError,
    TooManySteps,
    Truncated,
    Unavailable,
    UnknownApproval,
)
from .events import CallEnded, CallStarted, Emitted, StepEnded, StepStarted, ToolEnded, ToolStarted
from .inference.fallback import Fallback
from .inference.model_call import call
from .memory import Summarize, Window
from .middleware.approval import Approval, ApprovalRequested, AwaitingApproval
from .models.model import Model, ModelLike, Reply, Request, Schema, Stop, TextSink
from .pipelines.model_resolver import DEFAULT_MAX_TOKENS, DEFAULT_TEMP, Client, ClientModel
from .pipelines.pipeline import Pipeline, run
from .pipelines.presets import moa, moa_lite, self_moa
from .pipelines.stage import Stage, Step
from .pipelines.steps.generation import (
    P_RANK,
    P_REFINE,
    P_SYNTH,
    P_VOTE,
    Aggregate,
    Propose,
    Rank,
    Refine,
    Synthesize,
    Vote,
)
from .pipelines.steps.transforms import Dropout, Filter, Map, Repeat, Sample, Shuffle, Take
from .pipelines.steps.voting import Majority, SelfConsistency
from .runes.children import Child
from .runes.forks import CatchResult
from .strands.state import Memory
from .strands.strand import Strand
from .tools.tool import Tool, Toolset, tool

__all__ = [
    "DEFAULT_MAX_TOKENS",
    "DEFAULT_TEMP",
    "P_RANK",
    "P_REFINE",
    "P_SYNTH",
    "P_VOTE",
    "Agent",
    "Aggregate",
    "Approval",
    "ApprovalRequested",
    "AuthError",
    "AwaitingApproval",
    "BadRequest",
    "BrokenReply",
    "Budget",
    "BudgetExceeded",
    "CallEnded",
    "CallStarted",
    "CatchResult",
    "Child",
    "Client",
    "ClientModel",
    "ContextOverflow",
    "Conversation",
    "Definition",
    "Dropout",
    "Emitted",
    "Fallback",
    "Filter",
    "GaveUp",
    "Image",
    "InvalidOutput",
    "L",
    "Majority",
    "Map",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "ModelLike",
    "ModelTimeout",
    "NoOutput",
    "Pipeline",
    "Price",
    "Propose",
    "QuotaExceeded",
    "Rank",
    "RateLimited",
    "Refine",
    "Refused",
    "Repeat",
    "Reply",
    "Request",
    "Rune",
    "Sample",
    "Schema",
    "SelfConsistency",
    "Shuffle",
    "Stage",
    "Step",
    "StepEnded",
    "StepStarted",
    "Stop",
    "Strand",
    "StrandError",
    "Summarize",
    "Synthesize",
    "Take",
    "TextSink",
    "TooManySteps",
    "Tool",
    "ToolCall",
    "ToolEnded",
    "ToolStarted",
    "Toolset",
    "Truncated",
    "Unavailable",
    "UnknownApproval",
    "Usage",
    "Vote",
    "Window",
    "call",
    "moa",
    "moa_lite",
    "run",
    "self_moa",
    "tool",
]
