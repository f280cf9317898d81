"""The code that runs in the measured processes: jobs, and the setup functions of the subjects.

A setup function is an async generator that yields an operation. A job calls that operation,
measures it and checks its results.

A peer's interpreter has no Sennit and imports this directory as a top-level package. Imports within
it are therefore relative, and only `sennit_*`, `serving` and `cluster` import Sennit.

The `import` case measures everything that its worker imports, so jobs and setup functions with
additional dependencies are in separate modules.
"""
