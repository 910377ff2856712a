"""The verbs on JAX arrays, eagerly and transformed, against the same calls on NumPy arrays."""

import numpy as np
import pytest
from cpus import needs_compiler
from jax_helpers import assert_same, contents, every_verb, platform_devices, sharded, values
from processes import ROOT, run_python

import lowprec as lp
from lowprec import cpu

jax = pytest.importorskip("jax")
jnp = jax.numpy
P = jax.sharding.PartitionSpec


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each kind of device in turn, as JAX's default."""
    device = platform_devices(request.param)[0]
    with jax.default_device(device):
        yield device


def stack(results):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *results)


# Eagerly and under jit


@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("int4-g32-asym-bf16", "float16", {}),
        ("int8-row", "float32", {"axis": 0}),
        ("fp8", "bfloat16", {}),
        ("fp8-32x32", "float32", {"scale_layout": "gemm"}),
        ("mxfp6", "bfloat16", {"axis": -2}),
        ("nvfp4", "bfloat16", {"scale_layout": "gemm"}),
        ("nvfp4", "float32", {"amax": 3.5, "rounding": "stochastic", "seed": 2**63 + 5}),
    ],
)
def test_eager_and_jit_give_numpys_bytes(device, format, dtype, options):
    x = values(3, 35, 70, dtype=dtype)
    expected = every_verb(x, format, **options)
    for transform in (lambda function: function, jax.jit):
        results = transform(lambda x: every_verb(x, format, **options))(jnp.asarray(x))
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))
        assert_same(results, expected)


def test_a_transpose_inside_jit_is_read_in_its_own_order(device):
    x = values(40, 64)
    q = jax.jit(lambda x: lp.quantize(x.T, "mxfp8"))(x)
    assert_same(q, lp.quantize(x.T, "mxfp8"))


@pytest.mark.parametrize(("format", "shape"), [("nvfp4", (0, 32)), ("int8-row", (3, 0))])
def test_empty_arrays(device, format, shape):
    x = np.zeros(shape, "float32")
    assert_same(every_verb(jnp.asarray(x), format), every_verb(x, format))


@needs_compiler
@pytest.mark.parametrize(("format", "dtype"), [("mxfp8", "float32"), ("fp8", "bfloat16")])
def test_subnormals_survive(device, format, dtype):
    x = (values(2, 64) * 1e-39).astype(dtype)
    expected = every_verb(x, format)
    assert np.count_nonzero(expected[1]) > 32
    assert_same(jax.jit(lambda x: every_verb(x, format))(x), expected)
    assert_same(lp.amax(jnp.asarray(x)), lp.amax(x))


def test_subnormals_survive_on_the_threads_of_a_large_array():
    x = np.resize(values(1, 64) * np.float32(1e-39), (2048, 1024))
    q = lp.quantize(jax.device_put(x, jax.devices("cpu")[0]), "mxfp8")
    assert_same(q, lp.quantize(x, "mxfp8"))


def test_float64_needs_x64(device):
    x = values(4, 64, dtype="float64")
    with jax.enable_x64():
        wide = jnp.asarray(x)
        assert_same(every_verb(wide, "mxfp8"), every_verb(x, "mxfp8"))
        q = lp.quantize(wide, "mxfp8")
    with pytest.raises(TypeError, match=r"float64.*jax_enable_x64"):
        lp.quantize(wide, "mxfp8")
    with pytest.raises(TypeError, match=r"float64.*jax_enable_x64"):
        q.dequantize()
    assert_same(q.dequantize("float32"), lp.quantize(x, "mxfp8").dequantize("float32"))


def test_gptq_under_strict_promotion(device):
    w, x = values(8, 64), values(128, 64)
    with jax.numpy_rank_promotion("raise"):
        q = lp.gptq(jnp.asarray(w), "int4-g32", jnp.asarray(x.T @ x))
    errors = [
        np.linalg.norm(x @ (own - w).T)
        for own in (np.asarray(q.dequantize()), lp.fake_quantize(w, "int4-g32"))
    ]
    assert errors[0] < 0.9 * errors[1]


@needs_compiler
def test_debugging_modes(device):
    x = values(4, 64)
    with jax.disable_jit():
        assert_same(lp.quantize(jnp.asarray(x), "fp8"), lp.quantize(x, "fp8"))
    x[0, 0] = np.nan
    x = jnp.asarray(x)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        lp.quantize(x, "fp8")


@needs_compiler
def test_new_numbers_compile_nothing(device, caplog):
    x = values(5, 48)
    on_device = jnp.asarray(x)

    def compiles(amax, seed):
        caplog.clear()
        options = {"amax": amax, "rounding": "stochastic", "seed": seed}
        with jax.log_compiles():
            assert_same(lp.quantize(on_device, "fp8", **options), lp.quantize(x, "fp8", **options))
        return "Compiling" in caplog.text

    assert compiles(4.0, 1)
    assert not compiles(1e-40, 2**64 - 1)


def test_amax_of_any_kind(device):
    x = values(4, 64)
    expected = lp.quantize(x, "nvfp4", amax=2.0)
    elsewhere = jax.device_put(np.float32(2), jax.devices("cpu")[-1])
    for amax in (jnp.bfloat16(2), jnp.array([2]), np.array(2.0), elsewhere):
        q = lp.quantize(jax.device_put(x, device), "nvfp4", amax=amax)
        assert q.data.devices() == {device}
        assert_same(q, expected)
    assert_same(jax.jit(lambda x, a: lp.quantize(x, "nvfp4", amax=a))(x, 2.0), expected)
    assert_same(lp.quantize(x, "nvfp4", amax=jnp.float32(2)), expected)


def test_many_tensors_get_their_own_noise(device):
    xs = [values(4, 64)] * 2

    def many(xs):
        return lp.quantize_many(xs, "mxfp4", rounding="stochastic", seed=3)

    first, second = jax.jit(many)(xs)
    assert_same([first, second], many(xs))
    assert contents(first) != contents(second)


def test_rearranging(device):
    def rearrange(x):
        q = lp.quantize(x, "nvfp4-16x16", amax=lp.amax(x))
        halves = [lp.quantize(part, q.format, amax=lp.amax(x)) for part in (x[:16], x[16:])]
        pair = lp.QuantizedPair(q)
        pair.update_usage(rowwise=False, columnwise=True)
        blocked = lp.to_blocked(q.scale)
        joined = lp.concatenate(halves, check=False)
        return pair, q.with_scale_layout("gemm"), blocked, lp.from_blocked(blocked, 3, 4), joined

    x = values(40, 64)
    assert_same(rearrange(jnp.asarray(x)), rearrange(x))
    assert_same(jax.jit(rearrange)(x), rearrange(x))


def test_to_blocked_keeps_every_float8_byte(device):
    scale = np.arange(256, dtype="uint8").reshape(32, 8).view("float8_e8m0fnu")
    assert_same(lp.to_blocked(jnp.asarray(scale)), lp.to_blocked(scale))


def test_concatenate_compares_scales_only_outside_jit(device):
    def join(x):
        return lp.concatenate([lp.quantize(x[:2], "fp8"), lp.quantize(x[2:], "fp8")])

    with pytest.raises(ValueError, match="same amax="):
        join(jnp.asarray(values(4, 64)))
    with pytest.raises(TypeError, match="check=False"):
        jax.jit(join)(values(4, 64))


def test_what_would_write_in_place_is_refused():
    x = jax.device_put(values(4, 64), jax.devices("cpu")[0])
    q = lp.quantize(x, "fp8")
    for call in (
        lambda: lp.quantize(x, "fp8", out=q),
        lambda: lp.quantize(x, "fp8", noop=False),
        lambda: lp.quantize_both(x, "fp8", out=lp.QuantizedPair(q)),
        lambda: lp.fake_quantize(x, "fp8", out=x),
        lambda: q.dequantize(out=x),
        lambda: lp.quantize(x, lp.DelayedScaling()),
        lambda: lp.DelayedScaling(like=x),
    ):
        with pytest.raises(TypeError, match=r"cannot be changed.*amax="):
            call()
    with pytest.raises(TypeError, match="JAX key"):
        lp.quantize(x, "fp8", rounding="stochastic", seed=lp.RandomState(0))


# Keys


def noisy(x, key):
    return lp.fake_quantize(x, "mxfp4-rceil", rounding="stochastic", seed=key)


def test_a_key_is_a_seed(device):
    x, key = values(4, 64), jax.random.key(7)
    y = noisy(jnp.asarray(x), key)
    assert_same(jax.jit(noisy)(x, key), y)
    assert_same(noisy(jnp.asarray(x), jax.random.PRNGKey(7)), y)
    assert_same(noisy(x, key), y)
    for other in (jax.random.key(8), jax.random.key(7, impl="rbg")):
        assert contents(noisy(jnp.asarray(x), other)) != contents(y)


def test_mapped_keys_round_without_bias(device):
    x = jnp.full(32, 4.5, "float32")  # A quarter of the way from 4 to 6.
    draws = np.asarray(jax.vmap(noisy, (None, 0))(x, jax.random.split(jax.random.key(0), 64)))
    assert len(np.unique(draws, axis=0)) > 60
    assert abs(draws.mean() - 4.5) < 0.1


def test_other_jax_seeds_are_refused():
    for seed in (jnp.int32(1), jnp.ones(2), jax.random.split(jax.random.key(0))):
        with pytest.raises(TypeError, match="must be one key"):
            noisy(jnp.ones(32), seed)


# Gradients


def test_fake_quantize_has_the_identity_as_its_gradient(device):
    x, weights = values(4, 64), values(4, 64)[::-1].copy()

    def loss(x, amax):
        y = lp.fake_quantize(x, "fp8", amax=amax)
        return (y * weights).sum(), y

    for function in (loss, jax.jit(loss), jax.checkpoint(loss)):
        (of_x, of_amax), y = jax.grad(function, (0, 1), has_aux=True)(x, 0.5)
        assert_same([y, of_x], [lp.fake_quantize(x, "fp8", amax=0.5), weights])
        assert of_amax == 0


def test_higher_and_forward_derivatives(device):
    x = values(32)
    y, tangent = jax.jvp(lambda x: lp.fake_quantize(x, "mxfp4"), [x], [x[::-1].copy()])
    assert_same([y, tangent], [lp.fake_quantize(x, "mxfp4"), x[::-1]])
    hessian = jax.jit(jax.hessian(lambda x: (lp.fake_quantize(x, "mxfp4") ** 2).sum()))(x)
    np.testing.assert_array_equal(hessian, 2 * np.eye(32))


def test_other_results_are_detached(device):
    def loss(x):
        q = lp.quantize(x, "fp8-row")
        return q.dequantize().sum() + q.scale.sum() + lp.amax(x) + x[0, 0]

    gradient = np.asarray(jax.grad(loss)(values(4, 64)))
    assert gradient[0, 0] == 1 and np.count_nonzero(gradient) == 1


# Pytrees, vmap and scan


@pytest.mark.parametrize("first", ["import lowprec.jax", "lp.amax(jax.numpy.ones(1))"])
def test_pytrees_are_registered_without_torch(first):
    run_python(
        "-c",
        "import os, sys; os.environ['JAX_PLATFORMS'] = 'cpu'\n"
        "import numpy as np, lowprec as lp\n"
        "assert 'jax' not in sys.modules\n"
        f"import jax; {first}\n"
        "assert len(jax.tree.leaves(lp.quantize_both(np.ones((2, 8)), 'nvfp4'))) == 6\n"
        "assert not {'torch', 'cupy'} & set(sys.modules)",
    )


def test_the_first_rows_of_a_numpy_stack_are_a_pytree():
    part = lp.quantize(values(2, 8, 64), "fp8-row")[:, :3]
    assert_same(jax.jit(lp.dequantize)(part), part.dequantize())


def test_pytree_paths_and_placeholders(device):
    pair = lp.quantize_both(jnp.asarray(values(4, 64)), "int4-asym")
    pair.update_usage(rowwise=False)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(pair)]
    assert paths == [".columnwise.data", ".columnwise.scale", ".columnwise.offset"]
    assert jax.eval_shape(lambda pair: pair.columnwise, pair).shape == (4, 64)
    assert_same(jax.jit(lp.dequantize)(pair), jax.device_get(pair).dequantize())
    with pytest.raises(ValueError, match="scale is float16"):
        jax.tree.map(
            lambda a: a.astype("float16") if a.dtype == "float32" else a, pair
        ).dequantize()


@pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        ("int4-g32-asym", (70,), {}),
        ("fp8", (70,), {}),
        ("fp8", (3, 70), {"axis": 0}),
        ("fp8-32x32", (35, 70), {"scale_layout": "gemm"}),
        ("nvfp4", (5, 70), {"scale_layout": "gemm"}),
        ("mxfp4", (5, 70), {"rounding": "stochastic", "seed": 1}),
    ],
)
def test_vmap_equals_separate_calls(device, format, shape, options):
    xs = values(3, *shape, dtype="bfloat16")
    mapped = jax.jit(jax.vmap(lambda x: every_verb(x, format, **options), in_axes=1))
    results = mapped(np.moveaxis(xs, 0, 1))
    assert_same(results, stack([every_verb(x, format, **options) for x in xs]))
    assert results[0].shape == xs.shape
    assert_same(results[0].dequantize(), results[1])


def test_vmap_refuses_an_axis_that_is_stored_elsewhere():
    x = values(32, 32, 32)
    q = lp.quantize(jnp.asarray(x), "mxfp8", axis=1)
    with pytest.raises(ValueError, match="only the axes in front"):
        jax.vmap(lp.dequantize, 1, 1)(q)
    assert_same(jax.vmap(lp.dequantize)(q), q.dequantize())
    last = lp.quantize(jnp.asarray(x), "mxfp8")
    assert_same(jax.vmap(lp.dequantize, 1, 1)(last), last.dequantize())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("count", [32, 5])
def test_vmap_refuses_to_stack_behind_the_blocked_axis(wrap, count):
    x = jnp.asarray(values(count, 32, 32))
    by_columns = wrap(lambda x: lp.quantize(x, "mxfp8", axis=0))
    with pytest.raises(ValueError, match="only the axes in front"):
        wrap(jax.vmap(by_columns, out_axes=1))(x)
    wanted = lp.fake_quantize(x, "mxfp8", axis=1)
    assert_same(wrap(jax.vmap(by_columns))(x).dequantize(), wanted)
    twice = wrap(jax.vmap(jax.vmap(by_columns)))(jnp.stack([x, x]))
    assert_same(twice.dequantize()[1], wanted)
    carried = jax.vmap(lambda x: jax.lax.fori_loop(0, 2, lambda _, q: q, by_columns(x)))
    assert_same(wrap(carried)(x).dequantize(), wanted)
    by_rows = jax.vmap(lambda x: lp.quantize(x, "mxfp8"), out_axes=1)
    assert_same(wrap(by_rows)(x).dequantize(), lp.fake_quantize(x, "mxfp8").swapaxes(0, 1))


def test_nested_vmap_with_a_shared_amax_or_a_shared_input(device):
    xs, amaxes = values(2, 4, 32), np.float32([1, 2, 30])

    def quantize(x, amax):
        return lp.quantize(x, "nvfp4", amax=amax)

    q = jax.vmap(jax.vmap(quantize, (None, 0)), (0, None))(xs, amaxes)
    assert_same(q, stack([stack([quantize(x, amax) for amax in amaxes]) for x in xs]))
    expected = np.array([[quantize(x, amax).dequantize() for amax in amaxes] for x in xs])
    assert_same([q.dequantize(), jax.vmap(lp.dequantize)(q)], [expected, expected])


def test_vmap_loops_only_where_it_must(device):
    xs = jnp.asarray(values(3, 4, 64))

    def loops(function):
        return "scan" in str(jax.make_jaxpr(jax.vmap(function))(xs))

    assert not loops(lambda x: lp.quantize(x, "mxfp8").dequantize())
    assert not loops(lambda x: lp.quantize(x, "fp8").dequantize())
    assert loops(lp.amax)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_results_are_arrays_under_jit_vmap_and_scan(device, format):
    def function(x):
        q = lp.quantize(x, format, scale_layout="gemm", batch_dims=1)
        return [q.mT, q[1].T, q[:, 1:, 32:], q.reshape(-1, 32), lp.stack([q[2], q[0]])]

    xs = values(2, 3, 4, 64)
    wanted = [function(x) for x in xs]
    assert_same(jax.jit(function)(xs[0]), wanted[0])
    assert_same(jax.vmap(function)(xs), [lp.stack(qs) for qs in zip(*wanted, strict=True)])
    experts = function(jnp.asarray(xs[0]))[0]
    _, scanned = jax.lax.scan(lambda _, q: (None, q.T.dequantize()), None, experts)
    assert_same(scanned, lp.fake_quantize(xs[0], format, batch_dims=1))


def test_an_empty_result_can_start_a_scan(device):
    def last(xs):
        start = lp.empty(xs.shape[1:], "nvfp4", like=xs)
        return jax.lax.scan(lambda _, x: (lp.quantize(x, "nvfp4"), None), start, xs)[0]

    xs = values(3, 4, 64)
    assert_same(jax.jit(last)(xs), lp.quantize(xs[2], "nvfp4"))


@pytest.mark.parametrize(("format", "layout"), [("fp8-32x32", "compact"), ("mxfp8", "gemm")])
def test_stacked_vectors_are_not_mistaken_for_a_matrix(device, format, layout):
    xs = values(3, 64)
    q = jax.vmap(lambda x: lp.quantize(x, format, scale_layout=layout))(xs)
    assert_same(jax.vmap(lp.dequantize)(q), np.stack([lp.fake_quantize(x, format) for x in xs]))
    with pytest.raises(ValueError, match="inside vmap"):
        q.dequantize()


def test_stacked_vectors_with_a_scale_each_have_no_other_direction(device):
    q = jax.vmap(lambda x: lp.quantize(x, "fp8"))(values(8, 8))
    with pytest.raises(ValueError, match="cannot be derived"):
        lp.QuantizedPair(q).update_usage(columnwise=True)


def test_scan_carries_stacks_and_slices_results(device):
    xs = values(3, 4, 64)

    def step(previous, x):
        pair = lp.quantize_both(x, "nvfp4")
        return pair.rowwise, (pair, previous.dequantize())

    last, (pairs, delayed) = jax.lax.scan(step, lp.quantize(jnp.asarray(xs[2]), "nvfp4"), xs)
    restored = np.stack([lp.fake_quantize(x, "nvfp4") for x in xs])
    assert_same(last, lp.quantize(xs[2], "nvfp4"))
    assert_same(pairs, stack([lp.quantize_both(x, "nvfp4") for x in xs]))
    assert_same(delayed, np.roll(restored, 1, axis=0))
    assert_same([pairs.dequantize(), jax.lax.map(lp.dequantize, pairs)], [restored, restored])


# Several devices


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def mesh(request):
    """Four host devices, or the GPUs."""
    devices = platform_devices(request.param)
    assert request.param == "gpu" or len(devices) >= 4
    return jax.sharding.Mesh(devices[: 4 if len(devices) >= 4 else 1], ("rows",))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(mesh, check_vma):
    def verbs(x):
        return every_verb(x, "mxfp4")

    x = values(4, 8, 64)
    mapped = jax.shard_map(
        verbs, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"), check_vma=check_vma
    )
    for function in (mapped, jax.jit(mapped)):
        results = function(sharded(x, mesh, "rows"))
        assert results[0].data.addressable_shards[0].data.shape[0] == 4 // mesh.size
        assert_same(results, verbs(x))


def test_shard_map_refuses_an_axis_that_is_stored_elsewhere():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("rows",))
    q = lp.quantize(jnp.asarray(values(32, 32, 32)), "int8-row", axis=1)
    specs = {"in_specs": P(None, "rows"), "out_specs": P(None, "rows")}
    with pytest.raises(ValueError, match="only the axes in front"):
        jax.shard_map(lp.dequantize, mesh=mesh, **specs)(
            jax.device_put(q, jax.NamedSharding(mesh, P()))
        )


def test_shards_share_a_scale_only_when_they_share_an_amax(mesh):
    def quantize(x, share):
        amax = jax.lax.pmax(lp.amax(x), "rows") if share else None
        return lp.quantize(x, "nvfp4", amax=amax)

    x = values(8, 64)
    expected = lp.quantize(x, "nvfp4")
    types = jax.eval_shape(lambda x: lp.quantize(x, "nvfp4"), x)
    specs = jax.tree.map(lambda field: P("rows") if field.ndim else P(), types)

    def run(share):
        mapped = jax.shard_map(
            lambda x: quantize(x, share), mesh=mesh, in_specs=P("rows"), out_specs=specs
        )
        return jax.jit(mapped)(sharded(x, mesh, "rows"))

    assert_same(run(share=True), expected)
    if mesh.size > 1:
        with pytest.raises(ValueError, match="replicat"):
            run(share=False)


def test_gradients_in_shard_map_with_a_key_for_each_device(mesh):
    def per_device(weights, x):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("rows"))
        return jax.vmap(lambda row: lp.fake_quantize(row, "fp8"))(x) * noisy(weights, key)

    mapped = jax.shard_map(per_device, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    weights, x = values(64), values(8, 64)
    gradient = jax.jit(jax.grad(lambda *arguments: mapped(*arguments).sum()))(
        sharded(weights, mesh), sharded(x, mesh, "rows")
    )
    expected = sum(lp.fake_quantize(row, "fp8") for row in x)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_arrays_outside_shard_map(mesh, axis_type):
    mesh = jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, axis_types=(getattr(jax.sharding.AxisType, axis_type),)
    )
    x = values(4, 40)  # Sharding the last axis cuts blocks.
    by_columns, by_rows = sharded(x, mesh, None, "rows"), sharded(x, mesh, "rows")
    assert_same(every_verb(by_columns, "nvfp4"), every_verb(x, "nvfp4"))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda x: (lp.fake_quantize(x, "nvfp4") ** 2).sum()))(by_rows)
        assert_same(gradient, 2 * lp.fake_quantize(x, "nvfp4"))
        for format in ("fp8", "mxfp8"):
            results = jax.jit(jax.vmap(lambda x, format=format: every_verb(x, format)))(by_rows)
            assert_same(results, stack([every_verb(row, format) for row in x]))


def test_work_stays_on_a_device_that_is_not_the_default():
    device = jax.devices("cpu")[1]
    results = every_verb(jax.device_put(values(4, 64), device), "fp8", amax=2.0)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))


@pytest.mark.gpu
def test_kernels_follow_xlas_stream_and_avoid_the_host(monkeypatch):
    def slowly(x):
        return jax.lax.fori_loop(0, 101, lambda _, x: jnp.roll(-x, 1, axis=0), x)

    x = values(2048, 4096, dtype="bfloat16")
    expected = lp.quantize(np.roll(-x, 101, axis=0), "nvfp4").dequantize()
    on_gpu = jax.device_put(x, platform_devices("gpu")[0])
    monkeypatch.delattr(cpu, "run")
    monkeypatch.delattr(cpu, "launcher_for")
    assert_same(jax.jit(lambda x: lp.quantize(slowly(x), "nvfp4").dequantize())(on_gpu), expected)


@pytest.mark.slow
def test_the_training_example_beats_quantizing_afterwards():
    lines = run_python(str(ROOT / "examples" / "jax_qat.py")).splitlines()
    _, afterwards, aware = (float(line.split()[-1]) for line in lines)
    assert aware < 0.7 * afterwards
