"""A packed model of diffusers or sentence-transformers runs, saves and loads again."""

import json
import shutil

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.17")

from architectures import write_tokenizer
from torch_helpers import assert_same, on_each_device, randn, relative_error

import lowprec.torch as lpt
from lowprec.torch.hf import LowprecConfig
from lowprec.torch.serving.kinds import packed_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*left dense")


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers", minversion="0.44")


@pytest.fixture
def denoiser(diffusers):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2, "sample_size": 8}
    return diffusers.DiTTransformer2DModel(**sizes, out_channels=4, num_embeds_ada_norm=10).eval()


@torch.no_grad()
def denoised(model):
    x, step = randn(2, 4, 8, 8, device=model.device, dtype=model.dtype), torch.tensor([1, 2])
    return model(x, step.to(x.device), step.to(x.device)).sample


@on_each_device
@pytest.mark.parametrize(("format", "activations"), [("nvfp4", None), ("fp8-row", "dynamic")])
def test_diffusers_saves_and_loads_a_packed_model(format, activations, device, denoiser, tmp_path):
    kind, count = type(denoiser), denoiser.num_parameters()
    denoiser.save_pretrained(tmp_path / "dense")
    options = {"dtype": torch.bfloat16, "device_map": device}
    settings = LowprecConfig(format, overrides={"ff": "int4"}, activations=activations)
    model = kind.from_pretrained(tmp_path / "dense", **options)
    lpt.quantize_model(model, format, overrides=settings.overrides, activations=activations)
    with pytest.raises(ValueError, match="holds a dense checkpoint"):
        model.save_pretrained(tmp_path / "dense", variant="packed")
    model.save_pretrained(shutil.copytree(tmp_path / "dense", tmp_path / "packed"), force=True)
    model.save_pretrained(tmp_path / "packed", max_shard_size="50KB")
    on_the_way = kind.from_pretrained(tmp_path / "dense", quantization_config=settings, **options)
    on_the_way.save_pretrained(tmp_path / "other", safe_serialization=False)
    loaded = [kind.from_pretrained(tmp_path / name, **options) for name in ("packed", "other")]
    for each in (on_the_way, *loaded):
        assert repr(each) == repr(model) and each.num_parameters() == count
        assert_same(each.buffers(), model.buffers())
        assert_same(denoised(each), denoised(model))
    assert each.float().dtype == torch.float32 and packed_weights(each)
    lpt.dequantize_model(each).save_pretrained(tmp_path / "again")
    assert "quantization_config" not in json.loads((tmp_path / "again/config.json").read_text())
    assert_same(denoised(kind.from_pretrained(tmp_path / "again").to(device)), denoised(each))


def test_diffusers_refuses_a_packed_model_that_it_would_misread(diffusers, denoiser, tmp_path):
    lpt.quantize_model(denoiser, "int4").save_pretrained(tmp_path)
    text, load = (tmp_path / "config.json").read_text(), type(denoiser).from_pretrained
    for old, new, message in [
        ('"lowprec"', '"unregistered"', "Unknown quantization type"),
        ("to_q.weight", "to_w.weight", "no such weight"),
        ('"format": "int4', '"format": "int8', "in the checkpoint, but the config"),
        ('"format": "int4', '"format": "nvfp4", "": "', "the checkpoint lacks"),
    ]:
        (tmp_path / "config.json").write_text(text.replace(old, new))
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def test_a_pipeline_of_diffusers_saves_its_packed_parts(diffusers, denoiser, tmp_path):
    parts = diffusers.AutoencoderKL(block_out_channels=(32,)), diffusers.DDIMScheduler(10)
    pipeline = diffusers.DiTPipeline(lpt.quantize_model(denoiser, "nf4"), *parts)
    pipeline.save_pretrained(tmp_path)
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "np"}
    got, wanted = (
        p([1], generator=torch.manual_seed(0), **options).images for p in (again, pipeline)
    )
    assert packed_weights(again.transformer) and (got == wanted).all()


@on_each_device
def test_sentence_transformers_saves_and_loads_a_packed_model(device, folders, tmp_path):
    library = pytest.importorskip("sentence_transformers", minversion="6")
    from sentence_transformers.base.modules import Dense

    source = write_tokenizer(shutil.copytree(folders["bert"], tmp_path / "in"))
    model = library.SentenceTransformer(str(source), device=device).float()
    model.tokenizer.pad_token = "w0"
    model.append(Dense(128, 64).to(device))
    model.save(folder := str(tmp_path / "dense"), create_model_card=False)

    def encoded(model):
        return model.encode(["w5 w6 w7", "w9"], convert_to_tensor=True)

    wanted, options = encoded(model), {"quantization_config": LowprecConfig("int8")}
    on_the_way = library.SentenceTransformer(folder, device=device, model_kwargs=options)
    for each in (on_the_way, lpt.quantize_model(model, "int8")):
        assert len(packed_weights(each)) >= 12 and 0 < relative_error(encoded(each), wanted) < 0.05
        each.save(out := str(tmp_path / "out"), create_model_card=False)
        again = library.SentenceTransformer(out, device=device)
        assert packed_weights(again).keys() == packed_weights(each).keys()
        assert_same(encoded(again), encoded(each))
