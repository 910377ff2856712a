"""Running any PyTorch model block by block, and watching what its weights multiply."""

import threading
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from lowprec.torch.calibration.blocks import in_lockstep, layers_of
from lowprec.torch.calibration.inputs import InputRecorder, Inputs

BLOCKS = ["layers.0", "layers.1", "layers.2"]


class Tangled(torch.nn.Module):
    """More passes between its layers than each one's output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
        self.results = []

    def forward(self, x):
        outputs = [x]
        for layer in self.layers:
            outputs.append(layer(sum(outputs).tanh()))
        self.results.append(outputs[-1].view(len(x), 8))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_every_batch_passes_a_block_before_any_enters_the_next():
    model, order = Tangled(), []
    batches = [{"x": noise(rows, 8, seed=rows)} for rows in (3, 5)]
    assert list(layers_of(model)) == BLOCKS
    with in_lockstep(model, BLOCKS, [partial(model, **batch) for batch in batches]) as lockstep:
        while block := lockstep.next_block:
            with InputRecorder(
                {name: model.get_submodule(name).weight for name in BLOCKS}
            ) as recorder:
                lockstep.run_next_block()
            order.append((block, {key: each.tokens for key, each in recorder.inputs.items()}))
    assert order == [(name, {(name, 0): 8}) for name in BLOCKS]
    for batch in batches:
        model(**batch)
    assert all(map(torch.equal, model.results[:2], model.results[2:]))


@pytest.mark.parametrize("shape", [(2, 8), (2, 9), (2, 3, 8)])
def test_no_thread_or_patch_outlives_a_run_that_is_cut_short(shape):
    """By its caller, by an error in a block, or by one in `forward`."""
    model, threads = Tangled(), threading.active_count()
    batches = [{"x": noise(*shape)}, {"x": noise(2, 8)}]
    with (
        pytest.raises(KeyboardInterrupt if shape == (2, 8) else RuntimeError),
        in_lockstep(model, BLOCKS, [partial(model, **batch) for batch in batches]) as lockstep,
    ):
        for _ in BLOCKS[: len(shape)]:
            lockstep.run_next_block()
        raise KeyboardInterrupt
    assert threading.active_count() == threads and not model.results
    assert not any("forward" in vars(layer) for layer in model.layers)


@pytest.mark.parametrize(
    "product",
    [
        lambda w, x: torch.nn.functional.linear(x, w[1]),
        lambda w, x: x @ w[1].T,
        lambda w, x: w[1] @ x.T,
        lambda w, x: torch.addmm(torch.zeros(4), x, w[1].T),
        lambda w, x: torch.bmm(torch.stack([0 * x, x]), w.mT),
    ],
)
def test_a_matrix_is_seen_however_it_is_multiplied(product):
    w, x = noise(2, 4, 6), noise(5, 6, seed=1)
    with InputRecorder({"w": w}) as recorder:
        product(w, x)
    inputs, wanted = recorder.inputs["w", 1], Inputs()
    wanted.add(x)
    assert sum(each.tokens for each in recorder.inputs.values()) == inputs.tokens == 5
    assert inputs.amax == x.abs().max() and torch.equal(recorder.matrices["w", 1], w[1])
    torch.testing.assert_close(inputs.hessian(), wanted.hessian())


def test_matrices_share_a_sum_only_while_their_inputs_are_equal():
    weights = {name: noise(4, 6, seed=seed) for seed, name in enumerate("qkvo")}
    given = {name: Inputs() for name in weights}
    with torch.inference_mode(), InputRecorder(weights) as recorder:
        # A "+" changes the rows in place, between two products. "O" is "o", on a copy of them.
        for seed, turns in enumerate(["qkvo", "qkv+o", "qk+voO", "qk"]):
            x = noise(4 + seed, 6, seed=seed)
            for name in turns:
                if name == "+":
                    x += 1
                else:
                    (x if name.islower() else x.clone()) @ weights[name.lower()].T
                    given[name.lower()].add(x)
    assert recorder.inputs["q", 0] is recorder.inputs["k", 0] is not recorder.inputs["v", 0]
    for name, wanted in given.items():
        got = recorder.inputs[name, 0]
        assert (got.tokens, got.amax) == (wanted.tokens, wanted.amax)
        assert torch.equal(got.hessian(), wanted.hessian())


def test_few_tokens_give_a_regular_hessian_and_many_give_their_own():
    few, many, x = Inputs(), Inputs(), noise(100_000, 8)
    few.add(x[:2])
    for rows in (x[:5], x[5:-3], x[-3:]):
        many.add(rows)
    assert torch.linalg.cond(few.hessian()) < 10
    for _ in range(2):  # Asking changes nothing.
        torch.testing.assert_close(many.hessian(), x.T @ x, rtol=1e-3, atol=0.05)
