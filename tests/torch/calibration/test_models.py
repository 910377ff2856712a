"""`quantize_model(calibration=...)` counts every real token once, and nothing else."""

import contextlib
import copy
import functools
import threading
import weakref

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.17")

from architectures import small_settings
from torch import nn
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec import ops
from lowprec.torch.calibration.inputs import Inputs

pytestmark = pytest.mark.filterwarnings("ignore")

ROUTED = {"num_experts_per_tok": 1}
MODELS = {
    "LlamaForCausalLM": {},
    "GPT2LMHeadModel": {},
    "OPTForCausalLM": {},
    "Qwen3MoeForCausalLM": ROUTED,
    "Llama4ForCausalLM": ROUTED,
    "MambaForCausalLM": {},
    "BertForSequenceClassification": {},
    "AlbertModel": {},
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0},
    "BartForConditionalGeneration": {},
}
SEQUENCES = [
    torch.randint(2, 96, (length,), generator=torch.Generator().manual_seed(seed))
    for seed, length in enumerate([9, 4, 7, 4, 2])
]


@functools.cache
def built(name="LlamaForCausalLM"):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**small_settings(kind.config_class, **MODELS[name]))).eval()


@pytest.fixture
def hessians_of(monkeypatch):
    """What `gptq` is given as a copy of a model is calibrated, in an order of their own."""

    def run(model, batches, **options):
        found = {}

        def recording(w, format, hessian, amax):
            found[w.float().cpu().numpy().tobytes()] = hessian
            return ops.quantize(w, format, amax=amax)

        monkeypatch.setattr(ops, "gptq", recording)
        lpt.quantize_model(copy.deepcopy(model), "int8", calibration=batches, **options)
        assert found
        return [found[key] for key in sorted(found)]

    return run


def assert_close(got, wanted):
    assert len(got) == len(wanted) and max(map(relative_error, got, wanted)) < 1e-4


def hessian_of(*rows):
    inputs = Inputs()
    for x in rows:
        inputs.add(x)
    return inputs.hessian()


def padded(sequences, length, pad=0, is_left=False):
    """The batch, and where its real tokens are."""
    batch = sequences[0].new_full((len(sequences), length, *sequences[0].shape[1:]), pad)
    mask = torch.zeros(len(sequences), length, dtype=torch.long)
    for row, x in enumerate(sequences):
        span = slice(length - len(x), None) if is_left else slice(len(x))
        batch[row, span], mask[row, span] = x, 1
    return batch, mask


def alone(sequences=SEQUENCES):
    return [x[None] for x in sequences]


@pytest.mark.parametrize("name", [name for name in MODELS if "Conditional" not in name])
def test_padding_does_not_count(name, hessians_of):
    overrides = {"re:.*(lm_head|pooler|classifier).*": "int8"}
    right, left = padded(SEQUENCES[:2], 9, 1), padded(SEQUENCES[3:], 12, 50, is_left=True)
    batches = [
        {"input_ids": right[0], "attention_mask": right[1]},
        SEQUENCES[2][None],
        transformers.BatchEncoding({"input_ids": left[0], "attention_mask": left[1].bool()}),
    ]
    wanted = hessians_of(built(name), alone(), overrides=overrides)
    assert_close(hessians_of(built(name), batches, overrides=overrides), wanted)


@on_each_device
def test_the_codes_and_the_count_of_tokens_are_the_same_for_any_padding(device):
    states = []
    for length, pad in [(9, 0), (20, 77)]:
        model = copy.deepcopy(built()).to(device)
        with pytest.warns(UserWarning, match="has only 26 tokens"):
            lpt.quantize_model(model, "int4", calibration=[padded(SEQUENCES, length, pad)])
        states.append(model.state_dict().values())
    assert_same(*states)


def test_the_padding_that_a_model_adds_itself_does_not_count(hessians_of):
    settings = small_settings(transformers.LongformerConfig)
    found = []
    for window in (32, 64):  # Each sees the whole of every sequence.
        torch.manual_seed(0)
        config = transformers.LongformerConfig(**settings, attention_window=window)
        found.append(hessians_of(transformers.LongformerModel(config), [padded(SEQUENCES, 9)]))
    assert_close(*found)


def causal(mask):
    return (mask[:, None, None] * torch.ones(mask.shape[1], mask.shape[1]).tril()).bool()


def additive(allowed):
    return torch.where(allowed, 0, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.float,
        causal,
        lambda mask: additive(causal(mask)),
        lambda mask: additive(causal(mask) | ~causal(mask).any(-1, keepdim=True)),
    ],
)
def test_every_form_of_mask_is_read(form, is_left, hessians_of):
    ids, mask = padded(SEQUENCES, 10, is_left=is_left)
    batch = {"input_ids": ids, "attention_mask": form(mask), "labels": ids}
    batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    assert_close(hessians_of(built(), [batch]), hessians_of(built(), alone()))


@pytest.mark.parametrize("wrapper", ["compile", "peft"])
def test_a_positional_mask_is_found_through_a_wrapper(wrapper, hessians_of):
    if wrapper == "peft":  # DoRA multiplies each input by the weight a second time.
        peft = pytest.importorskip("peft")
        settings = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
        model = peft.get_peft_model(copy.deepcopy(built()), settings)
    else:
        model = torch.compile(copy.deepcopy(built()), backend="eager")
    assert_close(hessians_of(model, [padded(SEQUENCES, 9)]), hessians_of(built(), alone()))


@pytest.mark.parametrize("name", [name for name in MODELS if "Conditional" in name])
@pytest.mark.parametrize("marked_by", ["mask", "labels", "token"])
def test_each_side_of_an_encoder_decoder_follows_its_own_padding(name, marked_by, hessians_of):
    targets, key = SEQUENCES[::-1], "labels" if marked_by == "labels" else "decoder_input_ids"
    pad = {"mask": 7, "labels": -100, "token": built(name).config.pad_token_id}[marked_by]
    (ids, mask), (target_ids, target_mask) = padded(SEQUENCES, 9), padded(targets, 9, pad)
    batch = {"input_ids": ids, "attention_mask": mask, key: target_ids}
    if marked_by == "mask":
        batch["decoder_attention_mask"] = target_mask
    pairs = [{"input_ids": x, key: y} for x, y in zip(alone(), alone(targets), strict=True)]
    assert_close(hessians_of(built(name), [batch]), hessians_of(built(name), pairs))


@pytest.mark.parametrize("length", [5, 8])
@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_own_transformer_leaves_out_its_padding(batch_first, length, hessians_of):
    torch.manual_seed(0)
    model = nn.Transformer(32, 2, 1, 1, 64, batch_first=batch_first)
    sources = [randn(size, 32, seed=size) for size in (5, 2, 3, 1, 4)]
    targets = [-x for x in sources[::-1]]

    def batch_of(x, y):
        x, y = (each if batch_first else each.transpose(0, 1) for each in (x, y))
        mask = model.generate_square_subsequent_mask(y.shape[int(batch_first)])
        return {"src": x, "tgt": y, "tgt_mask": mask}

    (x, x_mask), (y, y_mask) = padded(sources, length, 9), padded(targets, length, 9)
    batch = batch_of(x, y) | {"tgt_key_padding_mask": additive(y_mask == 1)}
    batch |= dict.fromkeys(["src_key_padding_mask", "memory_key_padding_mask"], x_mask == 0)
    wanted = hessians_of(model, [*map(batch_of, alone(sources), alone(targets))])
    assert len(wanted) == 7  # With each `out_proj`, whose product is inside PyTorch's attention.
    assert_close(hessians_of(model, [batch]), wanted)


class Masking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(32, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, x, *unnamed, attention_mask=None, **others):
        return self.layer(self.first(x), src_key_padding_mask=(x == 0).all(-1))


def test_padding_that_cannot_be_told_is_refused_with_nothing_changed():
    model, (x, mask) = Masking(), padded([randn(4, 32), randn(2, 32)], 4, 1)
    lonely = (causal(mask) & mask.bool()[:, None, :, None]) | torch.eye(4).bool()
    for batch, message in [
        ({"x": x, "mask": mask}, "what mask marks"),
        ({"x": x, "lengths": mask.sum(1)}, "what lengths marks"),
        ({"x": x, "more": {"attention_mask": mask}}, "what more marks"),
        ((x, mask), r"what \*1 marks"),
        ({"x": x, "attention_mask": mask[:, 1:]}, "which argument"),
        ({"x": x, "keys": -x, "attention_mask": mask}, "which argument"),
        ({"x": x, "attention_mask": mask, "patches": randn(7, 3)}, "which part of patches"),
        ({"x": x, "attention_mask": lonely}, "sees only itself"),
        (x * mask[..., None], "masks padding"),
    ]:
        with pytest.raises(ValueError, match=f"{message}.*each sequence as a batch of its own"):
            lpt.quantize_model(model, "int8", calibration=[x, batch])
        assert type(model.first) is nn.Linear


@pytest.mark.parametrize("name", ["mask", "attention_mask"])
def test_a_mask_of_pairs_of_positions_is_no_padding(name, hessians_of):
    model, x, window = Masking(), randn(2, 6, 32), torch.ones(6, 6).tril().triu(-2)
    assert_close(hessians_of(model, [{"x": x, name: window}]), hessians_of(model, [x]))


class Looped(nn.Module):
    def __init__(self, order):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.order = nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), order

    def forward(self, x):
        for step in self.order(x):
            weight = self.layers[0].weight
            if step == "read":
                x = x @ weight.T
            elif step == "transposed":
                x = x @ weight
            else:
                x = self.layers[step](x)
            x = x.tanh()
        return x


@pytest.mark.parametrize(
    "order",
    [
        lambda x: [0, 0, 0, 1],
        lambda x: [0, 1] * 3,
        lambda x: [1, 0, 1] if len(x) == 40 else [0, 1, 1, 0],
        lambda x: ["read", 1, 0, 1, "read"],
        lambda x: ["transposed", 0, 1],
    ],
)
def test_every_call_counts_with_the_dense_models_inputs(order, hessians_of):
    model, batches = Looped(order), [randn(40, 32), randn(50, 32, seed=1)]
    given = [[], []]
    for x in batches:
        for count, step in enumerate(steps := order(x)):
            if step != "transposed":
                before = Looped(lambda x, steps=steps[:count]: steps)
                given[step == 1].append(before(x))
    got = sorted(hessians_of(model, batches), key=torch.trace)
    assert_close(got, sorted((hessian_of(*rows) for rows in given), key=torch.trace))


def test_a_token_that_meets_a_weight_three_times_is_one_token():
    with pytest.warns(UserWarning, match="has only 900 tokens"):
        lpt.quantize_model(Looped(lambda x: [0, 1] * 3), "int8", calibration=[randn(900, 32)])


def test_one_blocks_inputs_are_held_at_a_time(monkeypatch):
    alive, most, add = weakref.WeakSet(), [], Inputs.add

    def recording(self, x):
        alive.add(self)
        most.append(len(alive))
        add(self, x)

    monkeypatch.setattr(Inputs, "add", recording)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
    lpt.quantize_model(model, "int8", calibration=[randn(40, 32), randn(9, 32)])
    assert max(most) == 1 and len(most) == 12


def test_all_arithmetic_is_in_the_callers_thread():
    threads = set()

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ == "tanh":
                threads.add(threading.current_thread())
            return super().__torch_function__(function, types, args, kwargs)

    lpt.quantize_model(Looped(lambda x: [0, 1]), "int8", calibration=[Traced(randn(9, 32))])
    assert threads == {threading.current_thread()}


def test_a_late_failure_packs_nothing():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
    model[1].bias.data[0] = torch.inf
    with pytest.raises(ValueError, match=r"gives 2\.weight inputs that are not finite"):
        lpt.quantize_model(model, "int8", calibration=[randn(9, 32)])
    assert all(type(layer) is nn.Linear for layer in model)


@contextlib.contextmanager
def matmul_precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
        assert torch.get_float32_matmul_precision() == name
    finally:
        torch.set_float32_matmul_precision(before)


@on_each_device
@pytest.mark.parametrize("lowered", [torch.float16, torch.bfloat16, "high", "medium"], ids=str)
def test_a_lowered_precision_changes_nothing(lowered, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 64)).to(device)
    x, seen = 30 * torch.randn(4096, 256).to(device), []
    wanted = lpt.quantize_model(copy.deepcopy(model), "int4-g32", calibration=[x])
    model.register_forward_pre_hook(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    is_named = isinstance(lowered, str)
    with matmul_precision(lowered) if is_named else torch.autocast(device, lowered):
        lpt.quantize_model(model, "int4-g32", calibration=[x])
    assert set(seen) == {"highest"}
    assert_same(model.state_dict().values(), wanted.state_dict().values())
