"""The `warploom` command. Generated text goes to stdout, and everything else to stderr."""

import typer

from warploom.cli.bench import bench
from warploom.cli.info import info
from warploom.cli.serve import serve
from warploom.cli.text import chat, generate

app = typer.Typer(
    help="Runs language models on Warploom's own kernels, on a GPU or the CPU.", add_completion=False,
    no_args_is_help=True, pretty_exceptions_enable=False
)
for command in (generate, chat, serve, bench, info):
    app.command()(command)
