"""Reads the program that a function lowers to for a GPU, which needs no GPU."""

import math
import re
from typing import NamedTuple

import jax

# Only the programs that earlier releases exported call these.
RETIRED = {
    "attention",
    "attention_backward",
    "portable_attention",
    "portable_attention_backward",
    "decode",
    "decode_forward",
    "hopper_forward",
    "portable_forward",
}


def unversioned(text):
    """Drops the versions from handlers' names, which only the tests of the stored format mind."""
    return re.sub(r"(?<=_forward)_v\d+\b", "", text)


class Launch(NamedTuple):
    target: str
    operand_shapes: list[tuple[int, ...]]
    result_shapes: list[tuple[int, ...]]
    in_place: bool
    attribute_types: dict[str, str]
    # The shapes again, for a handler that takes its buffers by name.
    operands: dict[str, tuple[int, ...]]
    results: dict[str, tuple[int, ...]]

    @property
    def handler(self):
        return unversioned(self.target)


def lowered_text(function, *arguments, platform="cuda"):
    # A new function each time: a cached lowering may be for another GPU or another kernel.
    traced = jax.jit(lambda *inputs: function(*inputs)).trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def _shapes(types):
    sizes = re.findall(r"tensor<((?:\d+x)*)", types)
    return [tuple(map(int, re.findall(r"\d+", text))) for text in sizes]


def largest_array(text):
    return max(map(math.prod, _shapes(text)))


def _attribute_types(attributes):
    ours = "".join(re.findall(r"backend_config = \{(.*?)\}", attributes))
    ours = re.sub(r'"[^"]*"', "text : str", ours)
    return dict(re.findall(r"(\w+) = [^,:]+(?: : (\w+))?(?:,|$)", ours))


def _by_name(kind, attributes, types):
    names = re.search(rf'\b{kind} = "([^"]*)"', attributes)
    return dict(zip(names[1].split(","), _shapes(types), strict=True)) if names else {}


def launches(function, *arguments):
    return launches_in(lowered_text(function, *arguments))


def launches_in(text):
    calls = re.findall(r"custom_call @jax_fused_(\w+)(.*) : (.*) -> (.*)", text)
    return [
        Launch(
            name,
            _shapes(operands),
            _shapes(results),
            "output_operand_alias<" in attributes,
            _attribute_types(attributes),
            _by_name("operands", attributes, operands),
            _by_name("results", attributes, results),
        )
        for name, attributes, operands, results in calls
    ]


def handlers(function, *arguments):
    return [launch.handler for launch in launches(function, *arguments)]
