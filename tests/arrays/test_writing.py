"""`q[index] = x`, `q.at`, `copy` and `zeros`. test_chains.py draws writes at random."""

import copy
import pickle

import numpy as np
import pytest
from backends import Recording, host
from checks import assert_same_fields, assert_same_values, fields_of, moved, peak_bytes, rebuilt
from samples import EVERY_RULE, sample

import lowprec as lp

X = sample((4, 6, 64))


@pytest.mark.parametrize("name", EVERY_RULE)
def test_zeros_has_the_bytes_of_quantizing_zeros(name):
    for shape, options in [
        ((37,), {"scale_layout": "gemm"}),
        ((2, 0, 5), {}),
        ((2, 131, 37), {"axis": 1, "scale_layout": "gemm", "batch_dims": 1}),
    ]:
        q = lp.zeros(shape, name, like=X, dtype="bfloat16", **options)
        wanted = lp.quantize(np.zeros(shape, "bfloat16"), name, **options)
        assert repr(q) == repr(wanted)
        assert_same_fields(rebuilt(q), wanted)


def test_zeros_follows_like_and_makes_no_dense_array(any_backend):
    q = lp.zeros((3, 40, 64), "int4-g32-zp-bf16", like=any_backend.array(X.astype("float16")))
    assert any_backend.holds(q.scale) and q.dtype == "float16" and not host(q.dequantize()).any()
    assert peak_bytes(lambda: lp.zeros((1000, 1000), "mxfp4", like=X)) < 700_000


@pytest.mark.parametrize("name", ["fp8-row", "int4-g32-zp-bf16"])
def test_what_may_be_written(any_backend, name):
    q = lp.zeros(X.shape, name, like=any_backend.array(X))
    wanted, row = np.zeros_like(X), np.arange(64, dtype="int32")
    for key, x in enumerate([2.5, row.tolist(), X[2], any_backend.array(row[None, None])]):
        q, wanted[key] = q.at[key].set(x), host(x)
    q = q.at[:, -1].set(lp.quantize(any_backend.array(X[:1, :1, None]), name)[0])
    wanted[:, -1] = X[0, 0]
    assert_same_fields(q, lp.quantize(wanted, name))


@pytest.mark.parametrize(
    ("name", "key", "x", "error", "message"),
    [
        ("fp8", 0, 1.0, ValueError, "shares the tensor-wide scale"),
        ("nvfp4", [0, 1], X[:2], ValueError, "shares the tensor-wide scale"),
        ("fp8", 0, lp.quantize(X[0] / 9, "fp8"), ValueError, "x has scale .* same scale="),
        ("nvfp4", 0, lp.quantize(X[0] / 9, "nvfp4"), ValueError, "x has global_scale"),
        ("fp8", ..., lp.quantize(X, "fp8", batch_dims=1), ValueError, "each of several tensors"),
        ("fp8-row", np.s_[..., :32], 1.0, ValueError, "shares the scale of each row"),
        ("mxfp4", np.s_[..., :40], 1.0, ValueError, "cuts a block"),
        ("fp8-32x32", np.s_[:, 0], 1.0, ValueError, "square blocks"),
        ("mxfp4", 0, X[:2], ValueError, "does not broadcast"),
        ("mxfp4", 0, lp.quantize(X[0], "mxfp8"), ValueError, "x is mxfp8.*x.dequantize"),
        ("mxfp4", 0, lp.quantize(X[0], "mxfp4", axis=0), ValueError, "along axis -2"),
        ("mxfp4", 0, X[0].astype("complex64"), TypeError, "dtype of x"),
        ("mxfp4", 0, "1", TypeError, "x is of type str"),
        ("mxfp4", [0, 4], 1.0, IndexError, "out of bounds"),
    ],
)
def test_a_refused_write_changes_nothing(name, key, x, error, message):
    q = lp.quantize(X, name)
    with pytest.raises(error, match=message):
        q[key] = x
    with pytest.raises(error, match=message):
        q.at[key].set(x)
    assert_same_fields(q, lp.quantize(X, name))


def test_one_read_only_field_stops_the_whole_write():
    q = lp.quantize(X, "int4")
    q.scale.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        q[0] = 1
    assert_same_fields(q, lp.quantize(X, "int4"))


def test_a_write_reaches_the_source_of_a_part_or_is_refused(backend):
    q = lp.quantize(backend.array(X), "mxfp4")
    q[1][2] = 0
    q.mT[0, :, 0] = 0
    for lost in (q[::2], q[..., :32], q.swapaxes(0, 1)):
        with pytest.raises(ValueError, match="leave that array wrong"):
            lost[0] = 0
    for own in (q[[2, 3]], q[::2].copy(), q[::2].at[0].set(1)):  # As a plain array's are copies.
        own[1] = 0
        assert not host(own.dequantize())[1].any()
    wanted = X.copy()
    wanted[1, 2] = wanted[0, 0] = 0
    assert_same_fields(q, lp.quantize(wanted, "mxfp4"))


@pytest.mark.parametrize("layouts", [("compact", "gemm"), ("gemm", "compact"), ("gemm", "gemm")])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8-1x128", "fp8", "int4-g32-zp-bf16"])
def test_two_layouts_follow_each_other_wholly_or_not_at_all(backend, name, layouts):
    x, new = backend.array(X), backend.array(X[::-1] * 100)
    outcomes = [lp.fake_quantize(host(own), name) for own in (x, new)]
    for write in (
        lambda q: q.__setitem__(..., new),
        lambda q: lp.quantize(new, name, scale_layout=q.scale_layout, out=q),
    ):
        for order in (1, -1):
            q = lp.quantize(x, name, scale_layout=layouts[0])
            written, other = (q, q.with_scale_layout(layouts[1]))[::order]
            write(written)
            assert_same_values(written.dequantize(), outcomes[1])
            assert any(np.array_equal(host(other.dequantize()), own) for own in outcomes)


def test_a_write_does_not_reach_jaxs_memory():
    """Its results share single fields, as these two do their codes."""
    jax, _ = pytest.importorskip("jax"), pytest.importorskip("torch")
    q = lp.quantize(jax.device_put(X, jax.devices("cpu")[0]), "mxfp4")
    gemm, borrowed = q.with_scale_layout("gemm"), q.to("torch")
    for part in (borrowed, borrowed[0], borrowed.to("numpy")):
        with pytest.raises(ValueError, match="JAX's memory"):
            part[0] = 100
    borrowed.copy()[0] = 100
    assert_same_values(gemm.dequantize(), lp.fake_quantize(X, "mxfp4"))


def test_a_copied_part_shares_no_scale_with_its_copied_source(backend):
    source = lp.quantize(backend.array(X), "fp8")
    q, part = copy.deepcopy([source, source[:2]])
    part[...] = 100
    assert_same_fields(q, source)


def test_a_pickle_of_a_mapped_result_can_be_written(tmp_path):
    lp.save(tmp_path / "table", {"q": lp.quantize(X, "mxfp4")})
    q = pickle.loads(pickle.dumps(lp.load(tmp_path / "table", mmap=True)["q"], 5))
    q[0] = 0
    assert not q[0].dequantize().any()


def test_a_write_through_a_scalar_tensor_is_not_lost():
    """To PyTorch, `x[tensor(1)]` is a view."""
    torch = pytest.importorskip("torch")
    q = lp.quantize(torch.from_numpy(X), "mxfp4")
    with pytest.raises(ValueError, match="in one step"):
        q[torch.tensor(1)][2] = 0
    q[torch.tensor(1), 2] = 0
    assert not q[1, 2].dequantize().any()


def test_a_scale_that_requires_a_gradient_is_written_with_its_codes():
    torch = pytest.importorskip("torch")
    q, other = (lp.quantize(torch.from_numpy(X), "fp8-row") for _ in range(2))
    q.scale.requires_grad_()
    q[0] = X[1]
    other[...] = q
    assert_same_fields(other, lp.quantize(X[[1, 1, 2, 3]], "fp8-row"))
    assert not other.scale.requires_grad


@pytest.mark.slow
def test_inductor_keeps_a_copy_apart_from_its_source():
    torch = pytest.importorskip("torch")

    def step(q):
        own = q.copy()
        q[0], own[1] = q[2], q[3]
        return own

    q = lp.quantize(torch.from_numpy(X), "mxfp4")
    own = torch.compile(step, fullgraph=True)(q)
    assert_same_fields(q, lp.quantize(X[[2, 1, 2, 3]], "mxfp4"))
    assert_same_fields(own, lp.quantize(X[[0, 3, 2, 3]], "mxfp4"))


def test_a_result_may_overlap_its_target_and_ids_may_repeat(any_backend):
    """Whichever of the rows for one id is kept, it keeps its own scale."""
    x = sample((20_000, 32))
    q = lp.quantize(any_backend.array(x), "int8-row")
    rounded = host(q.dequantize())
    if any_backend.framework != "jax":
        q[1:] = q[:-1]
        rounded[1:] = rounded[:-1].copy()
        assert_same_values(q.dequantize(), rounded)
    ids = np.arange(len(x)) % 5 - 5 * (np.arange(len(x)) % 2)
    small = lp.zeros((5, 32), "int8-row", like=q).at[any_backend.array(ids)].set(q)
    for place, row in enumerate(host(small.dequantize())):
        assert (rounded[place::5] == row).all(1).any()


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_rows_under_a_tensor_wide_scale_take_a_result_with_that_scale(any_backend, name):
    options = {"batch_dims": 1, "amax": np.abs(X).max((1, 2))}
    q, new = (moved(lp.quantize(x, name, **options), any_backend) for x in (X, X[:, :2] / 2))
    wanted = np.concatenate([X[:, :4], X[:, :2] / 2], 1)
    assert_same_fields(q.at[:, 4:].set(new), lp.quantize(wanted, name, **options))
    with pytest.raises(ValueError, match="same scale="):
        q.at[::-1, 4:].set(new)
    whole = q.at[1].set(any_backend.array(X[0]))  # A whole tensor of the stack takes a new one.
    assert_same_fields(whole, lp.quantize(X[[0, 0, 2, 3]], name, batch_dims=1))


def test_jax_writes_through_at_with_a_traced_index():
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X)
    cache, whole = lp.zeros(X.shape, "fp8-row", like=x), lp.quantize(x, "fp8")
    with pytest.raises(TypeError, match=r"q\.at\[index\]"):
        cache[0] = 1
    filled = jax.lax.fori_loop(0, 6, lambda t, q: q.at[:, t].set(x[:, t]), cache)
    assert_same_fields(filled, lp.quantize(X, "fp8-row"))

    spare = filled.copy()
    step = jax.jit(lambda q, t: q.at[:, t].set(0), donate_argnums=0)
    address, written = spare.data.unsafe_buffer_pointer(), step(spare, 1)
    assert written.data.unsafe_buffer_pointer() == address and not written[:, 1].dequantize().any()
    assert_same_fields(filled, lp.quantize(X, "fp8-row"))

    # `jax.tree.map` would replace the scale of all the other rows.
    for rows in (lambda: x[0], lambda: lp.quantize(x[0], "fp8")):
        with pytest.raises(ValueError, match="shares"):
            jax.jit(lambda q, t, rows=rows: q.at[t].set(rows()))(whole, 1)

    def over_its_scale(q, t):
        return q.at[t].set(rebuilt(lp.quantize(x[0], "fp8", scale=q.scale), scale=q.scale))

    wanted = lp.quantize(X[[0, 0, 2, 3]], "fp8", amax=lp.amax(X))
    assert_same_fields(jax.jit(over_its_scale)(whole, 1), wanted)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_jax_arrays_are_gathered_and_written(axis_type):
    from jax_helpers import host_mesh, jax, sharded

    mesh, ids = host_mesh(axis_type, rows=4), np.array([3, 0, 1, 2])
    q = lp.quantize(sharded(X, mesh, "rows"), "mxfp4")

    def step(q, ids):
        return q.at[ids].set(q).at[0, 0].set(0.0)[ids].swapaxes(0, 1)

    with jax.set_mesh(mesh):
        assert_same_fields(jax.jit(step)(q, sharded(ids, mesh, "rows")), step(q.to("numpy"), ids))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layout"), [("int4-g32-zp-bf16", "compact"), ("mxfp4", "gemm")])
def test_cupy_captures_writes_and_gathers(name, layout):
    """A capture fails on any wait for the device."""
    cupy = pytest.importorskip("cupy")
    x, ids, recording = cupy.asarray(X[:, :2]), cupy.asarray([0, 1]), Recording(cupy)
    cache = lp.zeros(X.shape, name, like=x, scale_layout=layout)

    def step(q):
        q[:, ids] = x
        return q[:, ids]

    pool = cupy.cuda.MemoryPool()  # The graph keeps using what is freed while it is captured.
    with cupy.cuda.using_allocator(pool.malloc):
        with recording.stream:
            step(cache.copy())
        with recording.capturing():
            gathered = step(cache)
    ids += 3
    recording.replay()
    wanted = np.zeros_like(X)
    wanted[:, 3:5] = X[:, :2]
    assert_same_fields(cache, lp.quantize(wanted, name, scale_layout=layout))
    assert_same_fields(gathered, fields_of(lp.quantize(X[:, :2], name, scale_layout=layout)))
