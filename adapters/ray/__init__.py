"""A runtime that distributes keyed actors over a Ray cluster. Ray itself is imported lazily.

Each module imports only those listed after it:

| Module            | Responsibility                                                     |
|-------------------|--------------------------------------------------------------------|
| `runtime`         | The driver: starts, replaces and stops workers.                    |
| `worker`          | The Ray actor that hosts a worker's node.                          |
| `dispatcher`      | Runs a received request, and sends its text, events and outcome.   |
| `shared_limits`   | Provider rate limits, which the driver enforces for all workers.   |
| `node`            | One process's runtime: its connections, and routing over them.     |
| `remote_ref`      | The reference that turns a message into a request.                 |
| `deadlock_probes` | Detects wait cycles that span processes.                           |
| `shared_budgets`  | Usage and budgets that follow an ask to another process.           |
| `requests`        | A request's wire format, and its state at the sender and receiver. |
| `placement`       | Which worker owns a key.                                           |
| `rpc`             | Ordered, batched function calls between two processes.             |
| `serialization`   | Pickling of values, classes and errors.                            |
"""

from .errors import WorkerLost
from .runtime import RayRuntime
from .worker import WorkerInfo

__all__ = ["RayRuntime", "WorkerInfo", "WorkerLost"]
