"""The table of commands. Nothing heavy is imported until one runs."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from boxwright.cli.commands import data, evaluate, import_model, model, predict, train
from boxwright.cli.parameter_names import FlagFormatter
from boxwright.errors import use_parameter_formatter

COMMANDS: dict[str, Callable[..., None]] = {
    "check": data.check,
    "train": train.train,
    "evaluate": evaluate.evaluate,
    "predict": predict.predict,
    "track": predict.track,
    "serve": predict.serve,
    "export": model.export,
    "import": import_model.import_model,
    "convert": data.convert,
    "label": data.label,
    "review": data.review,
    "thresholds": evaluate.thresholds,
    "compare": train.compare,
    "inspect": model.inspect,
    "propose": predict.propose,
    "benchmark": model.benchmark,
    "cache": train.cache,
}

app = typer.Typer(
    help="Train an object detector in minutes on a CPU, then run it anywhere without PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command_name, command_function in COMMANDS.items():
    app.command(command_name)(command_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"boxwright {version('boxwright')}")
        raise typer.Exit


@app.callback()
def _prepare_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The stream's encoding may not cover a class name or file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    group: Any = context.command
    command = group.get_command(context, context.invoked_subcommand)
    context.with_resource(use_parameter_formatter(FlagFormatter(command.params)))
