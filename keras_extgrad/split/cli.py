"""The commands `keras-extgrad serve` and `keras-extgrad export`."""

import argparse
import dataclasses
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_extgrad import split
from keras_extgrad.split.limits import Limits

_TOKEN_VARIABLE = "KERAS_EXTGRAD_TOKEN"


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = vars(parser.parse_args(argv))
    _log_to_stderr()
    # PyTorch's idle threads would spin, and take the cores from a client on the same machine.
    # OpenMP reads this when it loads, which is when the factory imports PyTorch.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    command = options.pop("command")
    command(_call_factory(options.pop("factory"), parser), options, parser)


def _export(
    arguments: Mapping[str, Any], options: dict[str, Any], parser: argparse.ArgumentParser
) -> None:
    from keras_extgrad.split.server.export import export

    if (folder := options["checkpoint_dir"] or arguments.get("checkpoint_dir")) is None:
        parser.error("the factory names no checkpoint_dir, so give --checkpoint-dir")
    try:
        step = export(arguments.get("top"), Path(folder), options["out"], options["step"])
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    print(f"Wrote the model of step {step} to {options['out']}")


def _serve(
    arguments: Mapping[str, Any], options: dict[str, Any], parser: argparse.ArgumentParser
) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    grace = options.pop("grace")
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    try:
        server = split.Server(**_merge(arguments, options)).start()
    except (ImportError, OSError, TypeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    try:
        while not stop.wait(0.2):  # Python runs a signal handler only when this thread wakes.
            pass
    finally:
        server.stop(grace)


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("keras_extgrad.split")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="keras-extgrad")
    commands = parser.add_subparsers(required=True, metavar="{serve,export}")
    _add_serve(commands)
    _add_export(commands)
    return parser


def _add_export(commands: Any) -> None:
    export = commands.add_parser(
        "export",
        help="write a server's trained model to a file",
        description="Write the model in a checkpoint to a file that loads without keras_extgrad.",
        allow_abbrev=False,
    )
    export.set_defaults(command=_export)
    add = export.add_argument
    add("factory", help="module:function, as for serve")
    add("out", type=Path, help=".pt or .safetensors for PyTorch; .keras or .weights.h5 for Keras")
    add("--checkpoint-dir", help="the server's (default: the factory's)")
    add("--step", type=int, help="the server's step (default: that of the newest checkpoint)")


def _add_serve(commands: Any) -> None:
    serve = commands.add_parser(
        "serve",
        help="run a split-learning server",
        description="Run a split-learning server. Options override what the factory returns.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    serve.set_defaults(command=_serve)
    add = serve.add_argument
    add("factory", help="module:function, returning a dict of split.Server's arguments")
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, help="the port (default: a free one, shown in the log)")
    add("--token-file", help=f"a file with the token (default: ${_TOKEN_VARIABLE})")
    add("--certificate", help="a PEM certificate chain, which turns TLS on")
    add("--private-key", help="its PEM key")
    add("--insecure", action="store_true", help="ask for no TLS and draw no token, on any address")
    add("--checkpoint-dir", help="where to write checkpoints, and resume from")
    add("--checkpoint-every", type=int, metavar="STEPS", help="also checkpoint this often")
    add("--keep-checkpoints", type=int, metavar="N", help="how many of the newest stay")
    add("--keep-saved", type=int, metavar="N", help="for how many saved clients one stays too")
    add("--log-every", type=int, metavar="STEPS", help="the steps between lines of progress")
    add("--grace", type=float, default=10.0, metavar="SECONDS", help="for open steps at SIGTERM")
    for limit in dataclasses.fields(Limits):
        add(
            f"--max-{limit.name.replace('_', '-')}",
            type=type(limit.default),
            dest=limit.name,
            metavar="N",
            help=f"Limits.{limit.name} (default: {limit.default})",
        )


def _call_factory(name: str, parser: argparse.ArgumentParser) -> Mapping[str, Any]:
    module_name, _, function = name.partition(":")
    if not function or not all(part.isidentifier() for part in module_name.split(".")):
        parser.error(f"the factory is written module:function, as in my_server:build; got {name!r}")
    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        parser.error(f"cannot import {module_name!r} from {os.getcwd()}: {error}")
    if not callable(factory := getattr(module, function, None)):
        parser.error(f"the module {module_name!r} has no function {function!r}")
    arguments = factory()
    if not isinstance(arguments, Mapping):
        parser.error(
            f"{name} must return split.Server's arguments, as in dict(top=..., loss=..., "
            f"optimizer=...); got {type(arguments).__name__}"
        )
    return arguments


def _merge(arguments: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    # There is no --token, because every user of the machine can read a command line.
    if "token_file" in options:
        options["token"] = Path(options.pop("token_file")).read_text().strip()
    elif _TOKEN_VARIABLE in os.environ:
        options["token"] = os.environ[_TOKEN_VARIABLE]
    limits = {f.name: options.pop(f.name) for f in dataclasses.fields(Limits) if f.name in options}
    options["limits"] = dataclasses.replace(arguments.get("limits") or Limits(), **limits)
    return {**arguments, **options}


if __name__ == "__main__":
    main()
