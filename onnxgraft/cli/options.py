"""The options that several commands share. Their names are those of the API's keyword arguments."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

from onnxgraft.catalogue.phases import PHASES
from onnxgraft.cli import completion

PATH = click.Path(path_type=Path, readable=False)  # the API reports missing files, in its own words
PHASE = click.Choice(PHASES)


def _make_assignment_parser(
    convert: Callable[[str], Any],
) -> Callable[[click.Context, click.Parameter, Any], dict[str, Any]]:
    def parse_assignments(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
        parsed = {}
        for text in texts:
            name, equals, value = text.partition("=") if convert is str else text.rpartition("=")
            try:
                if not name or not equals:
                    raise ValueError
                parsed[name.strip()] = convert(value.strip())
            except ValueError:
                raise click.BadParameter(f"'{text}' is not of the form {parameter.metavar}") from None
        return parsed

    return parse_assignments


def _parse_shape(text: str) -> tuple[int, ...]:
    return tuple(int(dim) for dim in re.split("[,x]", text.strip("[]()")))


def _parse_symbolic_shape(text: str) -> tuple[int | str, ...]:
    """Parse `text` as `_parse_shape` does. An entry may also be a dimension name, or "?" for -1."""
    with suppress(ValueError):
        return _parse_shape(text)
    entries = [entry.strip().strip("'\"").replace("?", "-1") for entry in text.strip("[]()").split(",")]
    return tuple(entry if entry[:1].isalpha() or entry[:1] == "_" else int(entry) for entry in entries)


def split_commas(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[str]:
    return [flag.strip() for text in texts for flag in text.split(",")]


def _combine_options[Command: Callable[..., Any]](*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda wrapped, option: option(wrapped), reversed(options), command)


def _make_repeated_option(*names: str, metavar: str, help: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, multiple=True, metavar=metavar, help=help, **settings)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
rule_paths = _make_repeated_option(
    "--rules", metavar="PATH", type=PATH, help="Add a pack, a .graft file or a directory of them."
)
custom_op_libraries = _make_repeated_option(
    "--custom-op-library",
    "custom_op_libraries",
    metavar="FILE",
    type=PATH,
    help="Load this ONNX Runtime library of custom operators, which is native code.",
)
dims = _make_repeated_option(
    "--dim", "dims", metavar="NAME=N", callback=_make_assignment_parser(int), help="Make a symbolic dimension static."
)
shapes = _make_repeated_option(
    "--shape",
    "shapes",
    metavar="INPUT=1,3,224,224",
    callback=_make_assignment_parser(_parse_shape),
    help="Set an input's shape.",
)
trust_shapes = click.option(
    "--trust-shapes", is_flag=True, help="Trust value_info, and that axes of one name are equal."
)

target = click.option(
    "--target",
    metavar="NAME[@VERSION]",
    shell_complete=completion.targets,
    help="Where the model will run; see 'onnxgraft targets list'.  [default: portable]",
)
_make_flag_option = partial(
    _make_repeated_option, metavar="FLAG", callback=split_commas, shell_complete=completion.flags
)

rewriting = _combine_options(
    target,
    rule_paths,
    _make_flag_option("--enable", help="Enable a capability; see 'onnxgraft rules list'."),
    _make_flag_option("--disable", metavar="FLAG[/RULE]", help="Disable a capability, or one of its rules."),
    _make_flag_option("--only", help="Run only this capability and what it requires."),
    _make_repeated_option(
        "--include-node", "include_nodes", metavar="[FLAG=]GLOB", help="Change only the nodes of this name or output."
    ),
    _make_repeated_option(
        "--exclude-node",
        "exclude_nodes",
        metavar="[FLAG=]GLOB",
        help="Keep the nodes of this name or output as they are.",
    ),
    _make_repeated_option(
        "--set",
        metavar="FLAG.PARAM=VALUE",
        callback=_make_assignment_parser(str),
        shell_complete=completion.parameters,
        help="Set a capability's parameter.",
    ),
    dims,
    shapes,
    trust_shapes,
    click.option("--opset", type=int, metavar="N", help="Write the result at this opset."),
    click.option("--config", type=PATH, metavar="FILE", help="Replay what --save-config wrote."),
)

configuring = _combine_options(
    click.option("--save-config", type=PATH, metavar="FILE", help="Write the target and every choice, for --config."),
    click.option("--tune", is_flag=True, help="Time capabilities on and off on the target, and keep what is faster."),
    click.option(
        "--tune-budget",
        type=float,
        metavar="SECONDS",
        help="The time for --max-error, or for --tune.  [default: 60 for --tune]",
    ),
)

reducing_precision = _combine_options(
    click.option("--max-error", type=float, metavar="X", help="Quantise as far as this error on --inputs allows."),
    click.option(
        "--metric",
        type=click.Choice(["l2", "cosine", "top1"]),
        default="l2",
        show_default=True,
        help="Relative L2 error, 1 - cosine similarity, or the share of rows with another top-1.",
    ),
    click.option(
        "--metric-output",
        "metric_outputs",
        multiple=True,
        metavar="NAME",
        help="Measure the error on this output only.",
    ),
    click.option(
        "--objective",
        type=click.Choice(["speed", "size"]),
        default="speed",
        show_default=True,
        help="What --max-error gains.",
    ),
    click.option(
        "--precision", type=click.Choice(["float16", "bfloat16"]), help="Convert to this type wherever that is safe."
    ),
)

workers = _combine_options(
    click.option("--jobs", type=click.IntRange(1), metavar="N", help="Processes to use.  [default: one for each core]"),
    click.option("--scheduler", metavar="ADDRESS", help="Use this running Dask cluster instead."),
)

inputs = click.option(
    "--inputs",
    type=PATH,
    multiple=True,
    callback=lambda context, parameter, paths: list(paths) or None,
    metavar="PATH",
    help="Samples to use instead of generated inputs: .npz files, one batch each, or a directory of them.",
)

verify_dims = _make_repeated_option(
    "--verify-dim",
    "verify_dims",
    metavar="NAME=N",
    callback=_make_assignment_parser(int),
    help="Verify at this value of a dimension, which stays dynamic.",
)

comparing = _combine_options(
    inputs,
    verify_dims,
    click.option("--atol", type=float, metavar="X", help="Absolute tolerance, instead of one by element type."),
    click.option("--rtol", type=float, metavar="X", help="Relative tolerance, instead of one by element type."),
)

freeze_initializers = click.option(
    "--freeze-initializers", is_flag=True, help="Make the weights that are also inputs constants."
)
weights_file = click.option("--weights-file", metavar="NAME", help="Write the weights to this file, beside the output.")
_make_names_option = partial(_make_repeated_option, metavar="NAME,...", callback=split_commas)
_make_mapping_option = partial(_make_repeated_option, callback=_make_assignment_parser(str))

editing = _combine_options(
    _make_names_option("--keep-inputs", help="Make these values inputs, and remove what computes them."),
    _make_names_option("--keep-outputs", help="Make these values the only outputs."),
    _make_repeated_option(
        "--shape",
        "shapes",
        metavar="INPUT=batch,3,224,224",
        callback=_make_assignment_parser(_parse_symbolic_shape),
        help="Change an input's shape. A name makes an axis dynamic.",
    ),
    _make_mapping_option(
        "--input-type", "input_types", metavar="NAME=TYPE", help="Change the type of an input, or of all of one type."
    ),
    _make_mapping_option("--output-type", "output_types", metavar="NAME=TYPE", help="The same for outputs."),
    click.option("--float32", is_flag=True, help="Convert a whole float16 or bfloat16 model to float32."),
    _make_mapping_option("--rename", metavar="OLD=NEW", help="Rename an input, an output or another value."),
)


def move_sample_files(arguments: tuple[Path, ...], settings: dict[str, Any]) -> tuple[Path, ...]:
    """Move the .npz files among `arguments`, which a shell pattern after --inputs gives, to `settings["inputs"]`."""
    if not settings["inputs"]:
        return arguments
    settings["inputs"] += [path for path in arguments if path.suffix.lower() == ".npz"]
    return tuple(path for path in arguments if path.suffix.lower() != ".npz")
