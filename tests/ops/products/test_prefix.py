"""Products with the first rows of each matrix, as with the filled part of a cache."""

import pickle

import numpy as np
import pytest
from backends import NUMPY, host
from checks import assert_same_fields, assert_same_values, fields_of, moved, peak_bytes, rebuilt
from exact_products import assert_product
from samples import sample

import lowprec as lp

NAMES = ["fp8-row", "int4-g32-asym", "mxfp4", "nvfp4", "int8-row", "fp8-32x32", "int4-g32-had32"]


def cache_of(backend, name, count, shape=(2, 3, 700, 72)):
    """All that lies beyond the first rows is poison: NaN, wherever a field can hold one."""
    q = lp.quantize(sample(shape, "bfloat16"), name, batch_dims=1)
    q.data[..., count:, :] = 0x7F
    rows = -(-count // q._header.scheme.block_rows)
    q.scale[..., rows:, :] = 0xFF if q.scale.dtype == np.uint8 else np.nan
    return moved(q, backend)


@pytest.mark.parametrize("name", NAMES)
def test_attention_reads_only_the_filled_part(backend, name):
    for count in (32, 608) if name == "fp8-32x32" else (1, 613):
        part = cache_of(backend, name, count)[:, :, :count]
        alone = part.copy()
        for tokens in (4, 260):
            for b, wanted in ((part.mT, alone.mT), (part, alone)):
                x = backend.array(sample((2, 1, tokens, b.shape[-2]), "bfloat16"))
                assert_product(x @ b, x, wanted, rounds=backend.on_gpu)


@pytest.mark.parametrize("name", ["int8-row", "fp8-row-had32"])
def test_it_may_be_either_operand_and_meet_a_result(any_backend, name):
    part = cache_of(any_backend, name, 50, (2, 2, 3, 64, 64))[1, :, :, :50]
    alone, x = part.copy(), any_backend.array(sample((2, 3, 20, 64)))
    pairs = [(lp.quantize(x, name), part.mT), (part, x.mT), (part, x[0, 0, 0]), (part, part.mT)]
    for a, b in [*pairs, (x[0, 0, 0], part.mT)]:
        plain = [own.copy() if isinstance(own, lp.QuantizedArray) else own for own in (a, b)]
        got, wanted = (host(lp.matmul(*own, out_dtype="float32")) for own in ((a, b), plain))
        assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted)
    ends = any_backend.array(np.array([5, 5, 20], np.int32))
    by_experts = [lp.matmul(x[0, 0], q[0].mT, offsets=ends) for q in (part, alone)]
    assert_same_values(*by_experts)


@pytest.mark.parametrize("name", ["fp8-row", "int4-g32-had32"])
def test_nothing_is_copied(name):
    cache, x = lp.zeros((16, 8, 2048, 128), name, like=sample()), sample((16, 8, 1, 128))
    products = [lambda q: x @ q.mT, lambda q: q @ x.mT, lambda q: lp.quantize(x, name) @ q.mT]
    for product in [*products, lambda q: np.ones((16, 8, 1, 1999), np.float32) @ q]:
        assert peak_bytes(lambda own=product: own(cache[:, :, :1999])) < cache.nbytes / 3
    assert peak_bytes(lambda: cache[:, :, :1999][:, :, [5]]) < cache.nbytes / 30


def test_it_follows_its_source_and_is_otherwise_a_result_like_any(backend, tmp_path):
    x = sample((2, 3, 10, 64))
    cache = lp.zeros(x.shape, "int4-g32-zp-bf16", like=backend.array(x))
    part, wanted = cache[:, :, :7], lp.quantize(x[:, :, :7], cache.format)
    kept = part.copy()
    cache[...] = backend.array(x)
    assert not host(kept.dequantize()).any()
    assert (repr(part), part.nbytes, part.device) == (repr(wanted), wanted.nbytes, cache.device)
    lp.save(tmp_path / "part", {"q": part})
    others = rebuilt(part), pickle.loads(pickle.dumps(part)), lp.load(tmp_path / "part")["q"]
    for other in (
        part,
        *others,
        part.to("numpy"),
        part.mT.mT,
        lp.concatenate([part[:1], part[1:]]),
    ):
        assert_same_fields(other, fields_of(wanted))
    with pytest.raises(ValueError, match="read-only"):
        part[0] = 0
    with pytest.raises(ValueError, match="read-only"):
        lp.quantize(part.dequantize(), part.format, out=part)


def test_a_kernel_is_told_the_rows_that_are_stored(stand_in):
    """Its launch differs from that for a copy only in those, and it gets the cache's memory."""
    cache = cache_of(NUMPY, "fp8-row", 613, (2, 3, 700, 128))

    def launch(q, transposed, tokens=4):
        arrays = {name: stand_in.ndarray(own) for name, own in fields_of(q).items()}
        whole = rebuilt(q, **arrays)
        b = lp.arrays.prefix.Prefix(whole, 613) if q is cache else whole
        b = b.mT if transposed else b
        lp.matmul(stand_in.ndarray(sample((2, 3, tokens, b.shape[-2]), "bfloat16")), b)
        event = stand_in.events[-1]
        assert event.jobs[0]["STRAIGHT_DATA"] == whole.data.data.ptr
        sizes = np.frombuffer(
            event.parameters, np.uint64, int(event.constants["ARGUMENT_BYTES"]) // 8
        )
        return (event.name, event.constants, event.blocks), sizes[len(event.jobs[0]) :]

    for transposed in (True, False):
        (kernel, sizes), (same, others) = (
            launch(q, transposed) for q in (cache, cache[:, :, :613].copy())
        )
        assert kernel == same and kernel[0] == "multiply_tiles"
        changes = set(
            zip(others[sizes != others].tolist(), sizes[sizes != others].tolist(), strict=True)
        )
        assert {(613, 700), (6 * 613, 6 * 700)} <= changes and len(changes) <= 4  # And inverses.
    # The kernel for many tokens takes matrices to follow each other.
    assert launch(cache[:, :, :613].copy(), True, 1024)[0][0] == "multiply_many_tokens"
    assert launch(cache, True, 1024)[0][0] == "multiply_tiles"


def attend(query, keys, values, count):
    return (query @ keys[:, :, :count].mT).softmax(-1) @ values[:, :, :count]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorch_compiles_and_differentiates_it_with_no_copy(device, backend, fresh_compiler):
    torch = pytest.importorskip("torch")
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch.fx.experimental.proxy_tensor import make_fx

    cache = lp.quantize(torch.randn(2, 3, 40, 64, device=device), "fp8-row")
    query = (torch.randn(2, 3, 4, 64, device=device) / 8).requires_grad_()
    counter = CompileCounterWithBackend(backend)
    compiled, values = torch.compile(attend, backend=counter, fullgraph=True), cache.dequantize()
    for count in (5, 6, 17, 39):
        results = [attend(query, q, q, count) for q in (values, cache)]
        results.append(compiled(query, cache, cache, count))
        gradients = [torch.autograd.grad(own.square().sum(), query)[0] for own in results]
        for wanted, *others in (results, gradients):
            for own in others:
                torch.testing.assert_close(own, wanted, rtol=1e-3, atol=1e-3)
    assert counter.frame_count == 2
    graph = make_fx(lambda x: attend(x, cache, cache, 9))(query.detach())
    assert "lowprec.multiply" in graph.code and "clone" not in graph.code

    given = torch.compile(
        lambda q: (q.dequantize(), q.mT, q.data), backend="aot_eager", fullgraph=True
    )
    restored, turned, codes = given(cache[:, :, :9])
    assert torch.equal(codes, cache.data[:, :, :9]) and codes.is_contiguous()
    assert torch.equal(restored, values[:, :, :9]) and torch.equal(turned.dequantize(), restored.mT)
