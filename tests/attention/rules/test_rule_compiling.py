"""From a rule to a program's kernel images, which needs NVRTC but no GPU."""

import base64
import json
import re
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import missing
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support.lowering import largest_array, launches_in, lowered_text

import jax_fused
from jax_fused._attention.rules import cache, nvrtc, program
from jax_fused._attention.rules import source as rule_source
from jax_fused._attention.rules.instance import Instance
from jax_fused._core import extension, target

QUERY = jax.ShapeDtypeStruct((2, 2048, 4, 64), jnp.bfloat16)
TABLE = np.linspace(-1, 1, 4 * 9, dtype=np.float32).reshape(4, 9)
PREFIXES = np.int32([100, 700])


def attend(query, table, prefixes, **options):
    table, prefixes = jnp.asarray(table), jnp.asarray(prefixes)
    rules = {
        "score_mod": lambda s, b, h, i, j: jnp.tanh(s) + table[h, j - i] * table[h, i + j],
        "mask_mod": lambda b, h, i, j: (j <= i) | (j < prefixes[b]),
    }
    return jax_fused.dot_product_attention(query, query, query, **rules | options)


def infer(query, **options):
    return attend(query, TABLE, PREFIXES, **options)


def train(query, table):
    return jax.grad(lambda *x: attend(*x, PREFIXES).sum(), (0, 1))(query, table)


def programs_in(text):
    return re.findall(r'\bprogram = "([^"]*)"', text)


def unpacked(text):
    return json.loads(zlib.decompress(base64.b64decode(text)))


def packed(fields):
    return base64.b64encode(zlib.compress(json.dumps(fields).encode())).decode()


def handlers_in(text):
    return [launch.handler for launch in launches_in(text)]


def forget_programs():
    """Leaves only the disk's cache, as in a new process."""
    program._attributes.cache_clear()


@pytest.fixture
def compiler(hopper, cache_folder):
    if reason := nvrtc.why_missing():
        missing(reason)
    forget_programs()
    yield
    forget_programs()


@pytest.fixture
def compiles(compiler, monkeypatch):
    """Lists what NVRTC is asked for, and spares its seconds. An image's code is its flags."""
    requests = []

    def compile_source(source, headers, names, flags):
        requests.append(SimpleNamespace(source=source, flags=flags))
        return nvrtc.Compiled(" ".join(flags).encode(), ["kernel", "_Z6kSizesILi4096ELi512EE"], "")

    monkeypatch.setattr(nvrtc, "compile_source", compile_source)
    return requests


@pytest.mark.extension
@pytest.mark.usefixtures("compiler")
def test_every_kind_of_operand_and_the_devices_own_arithmetic_compile(lower_for):
    table, ids = jnp.asarray(TABLE), jnp.asarray(PREFIXES)

    def score_mod(s, b, h, i, j):
        vectors = table[h, 0] + table[h, i] * table[h, j] + table[h, j - i] * table[h, i + j]
        rounded = s.astype(jnp.float16) + (s * s).astype(jnp.bfloat16)
        return jnp.maximum(jnp.tanh(s), jnp.sin(s) / jnp.exp(s)) * vectors + rounded

    def mask_mod(b, h, i, j):
        bits = lax.population_count(i * j) + lax.clz(i + j) + (i >> j)
        return (ids[i] == ids[j]) & (table[i // 512, j // 256] > 0) | (bits > ids[j - i])

    # This card gets PTX, which takes far less time than machine code does.
    lower_for("99.0")
    text = lowered_text(lambda q: infer(q, score_mod=score_mod, mask_mod=mask_mod), QUERY)
    code = program.resolve(*programs_in(text), (99, 0)).code.decode()
    assert all(name in code for name in ("max.NaN.f32", "sin.approx", "popc", "cvt.rn.f16.f32"))


@pytest.mark.extension
@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(("family", "capability"), [("hopper", (9, 0)), ("portable", (8, 0))])
def test_rules_compile_for_both_passes(family, capability, lower_for):
    lower_for("{}.{}".format(*capability))
    text = lowered_text(train, QUERY, TABLE)
    images = [program.resolve(own, capability) for own in programs_in(text)]
    for image, step in zip(images, ("Forward", "Backward"), strict=True):
        assert image.code.startswith(b"\x7fELF")
        assert image.name.encode() in image.code
        assert all(part in image.name for part in (family, step, "RuleLogits", "RuleMask"))
        # These are the limits of an H100's or an A100's block, and of a kernel's parameters.
        assert 0 < image.shared_bytes <= (227 if family == "hopper" else 163) * 1024
        assert 0 < image.parameter_bytes <= 32764


@pytest.mark.extension
@pytest.mark.usefixtures("compiler")
def test_parameters_are_laid_out_alike_under_cuda_12_and_13(lower_for, monkeypatch):
    """A kernel that either one built hands its parameters to a rule's kernel."""
    lower_for("9.0")
    (text,) = programs_in(lowered_text(infer, QUERY))
    under_13 = program.resolve(text, (9, 0))

    headers = program._headers()
    of_12 = headers["cuda.h"].replace("alignas(128)", "alignas(64)")
    assert of_12 != headers["cuda.h"]
    monkeypatch.setattr(program, "_headers", lambda: headers | {"cuda.h": of_12})
    monkeypatch.setattr(program, "fingerprint", lambda: "other")
    assert program.resolve(text, (9, 0)).parameter_bytes == under_13.parameter_bytes


@pytest.mark.extension
@pytest.mark.usefixtures("compiler")
def test_a_failed_compile_raises_with_the_compilers_message():
    with pytest.raises(RuntimeError, match="no_such_type"):
        nvrtc.compile_source("no_such_type x;", {}, [], ["-arch=sm_80"])


@pytest.mark.extension
def test_another_process_compiles_nothing(compiles):
    first = programs_in(lowered_text(train, QUERY, TABLE))
    assert len(first) == len(compiles) == 2
    forget_programs()
    assert programs_in(lowered_text(train, QUERY, TABLE)) == first
    assert len(compiles) == 2


@pytest.mark.extension
@pytest.mark.parametrize(
    ("module", "name", "value"), [(program, "fingerprint", "other"), (nvrtc, "version", (99, 0))]
)
def test_other_headers_or_another_compiler_miss_the_cache(compiles, module, name, value):
    lowered_text(infer, QUERY)
    forget_programs()
    with mock.patch.object(module, name, return_value=value):
        lowered_text(infer, QUERY)
    assert len(compiles) == 2


@pytest.mark.extension
def test_new_values_and_lengths_give_the_same_program(compiles):
    first = programs_in(lowered_text(infer, QUERY))
    longer = QUERY.update(shape=(2, 5000, 4, 64))
    assert programs_in(lowered_text(lambda q: attend(q, -TABLE, PREFIXES + 1), longer)) == first
    assert programs_in(lowered_text(attend, QUERY, TABLE, PREFIXES)) == first
    assert len(first) == len(compiles) == 1


@pytest.mark.extension
def test_a_changed_closure_is_seen(compiles):
    def mask_mod(b, h, i, j):
        return i - j < width

    programs = []
    for width in (5, 6, 5):  # noqa: B007
        programs += programs_in(lowered_text(lambda q: infer(q, mask_mod=mask_mod), QUERY))
    assert programs[0] == programs[2] != programs[1]


@pytest.mark.extension
def test_no_text_of_the_users_reaches_the_compiler(compiles):
    def mask_with_secret(secret_batch, secret_head, secret_query, secret_key):
        with jax.named_scope("secret_scope"):
            secret_sum = checkpoint_name(secret_query + secret_key, "secret")
            return jax.jit(lambda secret_value: secret_value % 3 == 0)(secret_sum)

    (text,) = programs_in(lowered_text(lambda q: infer(q, mask_mod=mask_with_secret), QUERY))
    assert "rule::rem" in compiles[0].source
    for made in (compiles[0].source, json.dumps(unpacked(text)["instance"])):
        assert not any(word in made for word in ("secret", Path(__file__).stem, ".py"))


@pytest.mark.extension
def test_a_stored_instance_gives_the_same_source(compiles):
    def score_mod(s, b, h, i, j):
        odd = jnp.where(i + j == 3, jnp.nan, -0.0) + (s.astype(jnp.bfloat16) * 0.1) + jnp.round(s)
        return jnp.where((i * j).astype(jnp.uint32) > np.uint32(2**32 - 9), -jnp.inf, odd)

    def loss(query, bias):
        return jax.nn.relu(infer(query, score_mod=score_mod, bias=bias, logits_soft_cap=3)).sum()

    bias = jax.ShapeDtypeStruct((1, 4, 2048, 2048), jnp.float32)
    texts = programs_in(lowered_text(jax.grad(loss, (0, 1)), QUERY, bias))
    texts += programs_in(lowered_text(train, QUERY, TABLE))
    restored = [Instance.from_json(unpacked(text)["instance"]) for text in texts]
    assert len(restored) == 4
    assert list(map(rule_source.source, restored)) == [request.source for request in compiles]


# A backward pass with the rules of `attend`, as version 1 stores it. Never change it.
VERSION_1 = """{"version": 1, "fingerprint": "of that release", "images": [], "instance": {
"family": "portable", "is_backward": true, "dtype": "float32", "head_size": 64, "value_size": 64,
"score": {"nodes": [["operand", "float32", [], ["diagonal", 0, []]],
["operand", "float32", [], ["table", 2, [9]]], ["operand", "int32", [], ["head", 3, []]],
["input", "float32", [], "score"], ["tanh", "float32", [3], null], ["input", "int32", [], "i"],
["input", "int32", [], "j"], ["add", "int32", [5, 6], null], ["const", "int32", [], 0],
["lt", "bool", [7, 8], null], ["const", "int32", [], 9], ["add", "int32", [7, 10], null],
["select", "int32", [9, 7, 11], null], ["read", "float32", [1, 12], null],
["mul", "float32", [0, 13], null], ["add", "float32", [4, 14], null]],
"root": 15, "operands": [0, 1, 2], "diagonal_origin": 2},
"mask": {"nodes": [["operand", "int32", [], ["head", 0, []]], ["input", "int32", [], "j"],
["input", "int32", [], "i"], ["le", "bool", [1, 2], null], ["lt", "bool", [1, 0], null],
["or", "bool", [3, 4], null]], "root": 5, "operands": [0], "diagonal_origin": null},
"is_packed": false, "has_map": false, "has_cap": false, "has_slopes": false, "has_dropout": false,
"bias_dtype": null, "wants_bias_gradient": false, "wanted_gradients": [1, 2]}}"""


@pytest.mark.extension
@pytest.mark.usefixtures("compiler")
def test_a_program_of_version_1_compiles_even_for_an_unknown_card():
    image = program.resolve(packed(json.loads(VERSION_1)), (99, 0))
    assert f".entry {image.name}".encode() in image.code
    assert all(part in image.name for part in ("portable", "Backward", "RuleLogits", "RuleMask"))


def test_a_program_of_version_1_reads_its_operands_where_it_put_them():
    source = rule_source.source(Instance.from_json(json.loads(VERSION_1)["instance"]))
    reads = set(re.findall(r"of_(head|query|key|diagonal|table)<\w+>\((\d+)", source))
    assert reads == {("head", "0"), ("diagonal", "1"), ("table", "2"), ("head", "3")}
    assert "DiagonalGradient<1>" in source
    assert "target.add(2," in source


@pytest.mark.extension
def test_a_program_is_served_by_its_own_image(compiles, cache_folder, monkeypatch):
    (text,) = programs_in(lowered_text(infer, QUERY))
    monkeypatch.setenv(cache.SWITCH, str(cache_folder / "empty"))
    monkeypatch.setattr(nvrtc, "_library", lambda: None)
    code = " ".join(compiles[0].flags).encode()
    assert code.endswith(b"-arch=sm_90a")
    assert program.resolve(text, (9, 0)) == (code, "kernel", 4096, 512)
    assert len(compiles) == 1


@pytest.mark.extension
def test_an_image_for_other_headers_is_compiled_again(compiles, monkeypatch):
    (text,) = programs_in(lowered_text(infer, QUERY))
    monkeypatch.setattr(program, "fingerprint", lambda: "of a later release")
    program.resolve(text, (9, 0))
    assert len(compiles) == 2
    assert compiles[1] == compiles[0]


@pytest.mark.extension
def test_an_image_for_another_card_is_compiled_again(compiles, lower_for):
    lower_for("8.9")
    (text,) = programs_in(lowered_text(infer, QUERY))
    assert program.resolve(text, (8, 0)).code.endswith(b"-arch=sm_80")
    assert [request.flags[-1] for request in compiles] == ["-arch=sm_89", "-arch=sm_80"]


@pytest.mark.extension
@pytest.mark.parametrize(
    ("maker", "driver", "card", "fits"),
    [
        ((12, 9), 12020, "8.0", True),
        ((12, 9), 13000, "8.0", True),
        ((13, 0), 12090, "8.0", False),
        # This card gets PTX.
        ((12, 9), 12090, "99.0", True),
        ((12, 9), 12080, "99.0", False),
    ],
)
def test_an_image_too_new_for_the_driver_is_compiled_again(
    compiles, lower_for, monkeypatch, maker, driver, card, fits
):
    lower_for(card)
    with mock.patch.object(nvrtc, "version", return_value=maker):
        (text,) = programs_in(lowered_text(infer, QUERY))
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 1))
    monkeypatch.setattr(extension.module(), "driver_version", lambda: driver)
    program.resolve(text, tuple(map(int, card.split("."))))
    assert len(compiles) == (1 if fits else 2)


def test_a_program_of_a_later_version_is_refused():
    with pytest.raises(ValueError, match="upgrade jax_fused"):
        program.resolve(packed({"version": program.VERSION + 1}), (9, 0))


@pytest.mark.extension
@pytest.mark.parametrize("exporter", ["8.6", "9.0", "12.0"])
def test_a_portable_export_has_an_image_for_every_card(compiles, exporter, lower_for, monkeypatch):
    lower_for(exporter)
    monkeypatch.setenv(target.SWITCH, "portable")
    exported = jax.export.export(
        jax.jit(lambda *x: train(*x)), platforms=["cuda"], disabled_checks=jax_fused.export_checks()
    )(QUERY, TABLE)
    forward, backward = programs_in(exported.mlir_module())
    monkeypatch.setattr(program, "_stored_image", mock.Mock(side_effect=AssertionError("compiled")))
    for card in (80, 86, 89, 90, 100, 120):
        for text in (forward, backward):
            flags = program.resolve(text, divmod(card, 10)).code.decode()
            kind, built = re.search(r"-arch=(sm|compute)_(\d+)$", flags).groups()
            # Machine code runs within its major version, and PTX on all later cards.
            assert int(built) <= card
            assert kind == "compute" or int(built) // 10 == card // 10
            # The built kernels that share the backward pass's workspace add vectors from 9.0 on.
            assert f"JF_ADDS_VECTORS={text is backward and card >= 90:d}" in flags


def uncompilable(s, b, h, i, j):
    return lax.lgamma(s + i * j)


def of_many_arrays(s, b, h, i, j):
    count = extension.module().max_rule_operands + 1
    return sum((s * jnp.asarray(TABLE)[h, i * n] for n in range(1, count + 1)), s)


LINE = f"{Path(__file__).name}:{uncompilable.__code__.co_firstlineno + 1}"


@pytest.fixture(params=["operation", "mask_operation", "type", "operands", "nvrtc"])
def refused(request, compiles, monkeypatch):
    """A call that can have no kernel, and what its message must say."""
    if request.param == "nvrtc":
        monkeypatch.setattr(nvrtc, "_library", lambda: None)
    eighth = jnp.float8_e4m3fn
    return {
        "operation": ({"score_mod": uncompilable}, rf"score_mod .* `lgamma` at \S*{LINE}"),
        "mask_operation": (
            {"mask_mod": lambda b, h, i, j: uncompilable(1.0, b, h, i, j) > 0},
            rf"mask_mod .* `lgamma` at \S*{LINE}",
        ),
        "type": ({"score_mod": lambda s, *_: s.astype(eighth)}, "score_mod .* float8_e4m3fn"),
        "operands": ({"score_mod": of_many_arrays}, r"may read \d+ arrays"),
        "nvrtc": ({}, "NVRTC.* pip install"),
    }[request.param]


# The composed back end would take a smaller call, since its weights fit in memory.
LONG = QUERY.update(shape=(2, 32768, 4, 64))


@pytest.mark.extension
def test_a_call_with_no_kernel_warns_once_and_runs_blockwise(refused, compiles):
    options, reason = refused
    with pytest.warns(UserWarning, match=f"blockwise path.*{reason}") as caught:
        texts = [lowered_text(lambda q: infer(q, **options), LONG) for _ in range(2)]
    assert len(caught) == 1
    assert not compiles
    assert [handlers_in(text) for text in texts] == [[], []]
    assert max(map(largest_array, texts)) < LONG.shape[1] ** 2


@pytest.mark.extension
def test_blockwise_takes_the_softmax_kernel_where_products_keep_their_weights_unrounded():
    with pytest.warns(UserWarning, match="blockwise path"):
        text = lowered_text(lambda q: infer(q, score_mod=uncompilable, precision="highest"), LONG)
    assert set(handlers_in(text)) == {"softmax"}


@pytest.mark.extension
def test_a_call_with_no_kernel_raises_under_cuda(refused):
    options, reason = refused
    with pytest.raises(ValueError, match=reason):
        lowered_text(lambda q: infer(q, **options, implementation="cuda"), LONG)


@pytest.mark.extension
def test_a_high_level_operation_is_named():
    def score_mod(s, b, h, i, j):
        return s + jnp.searchsorted(jnp.arange(9), i + j)

    # JAX 0.11 traces it to the loop that it is made of.
    with pytest.raises(ValueError, match=r"can't be compiled, `(searchsorted|scan)` at"):
        lowered_text(lambda q: infer(q, score_mod=score_mod, implementation="cuda"), QUERY)


@pytest.mark.extension
def test_any_operation_will_do_where_it_is_hoisted(compiles):
    def score_mod(s, b, h, i, j):
        return s + lax.lgamma(1.0 + abs(i - j))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lowered_text(lambda q: infer(q, score_mod=score_mod, implementation="cuda"), QUERY)
    assert len(compiles) == 1


def with_an_effect(s, b, h, i, j):
    jax.debug.print("{}", s)
    return s


BAD_FUNCTIONS = {
    "no_function": ("mask_mod", np.ones((4, 4), bool), "must be a function"),
    "too_few_arguments": ("score_mod", lambda b, h, i, j: 0.0, "must take 5 arguments"),
    "too_many_arguments": ("mask_mod", lambda s, b, h, i, j: True, "must take 4 arguments"),
    "nothing": ("score_mod", lambda *_: None, "one scalar.* got NoneType"),
    "text": ("mask_mod", lambda *_: "causal", "got str"),
    "pair": ("mask_mod", lambda b, h, i, j: (j <= i, j >= 0), "one scalar.* got tuple"),
    "vector": ("score_mod", lambda s, *_: s * jnp.ones(3), r"one scalar.* got shape \(3,\)"),
    "integer_mask": ("mask_mod", lambda b, h, i, j: i - j, "bool.* got int32"),
    "bool_logit": ("score_mod", lambda s, *_: s > 0, "real.* got bool"),
    "complex_logit": ("score_mod", lambda s, *_: s * 1j, "real.* got complex64"),
    "branch": ("score_mod", lambda s, b, h, i, j: s if i > j else 0.0, "jnp.where"),
    "and": ("mask_mod", lambda b, h, i, j: j <= i and j > 0, r"& and \|"),
    "list": ("score_mod", lambda s, b, h, i, j: s * [1, 2, 3, 4][h], "list"),
    "numpy": ("mask_mod", lambda b, h, i, j: j < PREFIXES[b], "jnp.asarray"),
    "effect": ("score_mod", with_an_effect, "side effects"),
}


@pytest.mark.parametrize("case", BAD_FUNCTIONS)
def test_a_bad_function_is_named(case):
    name, function, message = BAD_FUNCTIONS[case]
    with pytest.raises(TypeError, match=f"^{name} .*(?:{message})"):
        jax.eval_shape(lambda q: infer(q, **{name: function}), QUERY)
