"""Reads the program that a function lowers to for a GPU, which needs no GPU."""

import math
import re
from typing import NamedTuple

import jax


class Launch(NamedTuple):
    handler: str
    operand_shapes: list[tuple[int, ...]]
    result_shapes: list[tuple[int, ...]]
    in_place: bool
    attribute_types: dict[str, str]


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
    return dict(re.findall(r"(\w+) = [^,:]+(?: : (\w+))?(?:,|$)", ours))


def launches(function, *arguments):
    text = lowered_text(function, *arguments)
    calls = re.findall(r"custom_call @jax_fused_(\w+)(.*) : (.*) -> (.*)", text)
    return [
        Launch(
            name,
            _shapes(operands),
            _shapes(results),
            "output_operand_alias<" in attributes,
            _attribute_types(attributes),
        )
        for name, attributes, operands, results in calls
    ]


def handlers(function, *arguments):
    return [launch.handler for launch in launches(function, *arguments)]
