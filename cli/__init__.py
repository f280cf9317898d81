"""The `sennit` command: argument parsing and terminal output."""

from importlib import import_module
from typing import override

import click

# Command modules are imported lazily, so the summaries for `sennit --help` are defined here.
_COMMAND_SUMMARIES = {
    "ask": "Ask a model, a pipeline or an agent one question.",
    "eval": "Compare models, pipelines and agents on your own data.",
    "bench": "Benchmark Sennit against hand-written code and other libraries.",
    "serve": "Serve the models, pipelines and agents through OpenAI's protocol.",
}


class _LazyGroup(click.Group):
    @override
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, placeholder, remaining_args = super().resolve_command(ctx, args)
        return name, placeholder and import_module(f".{name}", __name__).command, remaining_args


main = _LazyGroup(
    "sennit",
    [click.Command(name, short_help=summary) for name, summary in _COMMAND_SUMMARIES.items()],
    help="Run the models, pipelines and agents that sennit.toml defines.",
    context_settings={"help_option_names": ["-h", "--help"]},
)
click.version_option(package_name="sennit")(main)
