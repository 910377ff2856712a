"""Fine-tune a model on packed weights, merge the adapter, and serve the result packed.

python examples/qlora.py OUT [--model NAME] [--text FILE] [--format nf4] [--serve int8] [--steps 30]

A run that was interrupted resumes from its last checkpoint in OUT.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import lowprec.torch as lpt
from lowprec.torch.hf import LowprecConfig

WINDOW, HELD_OUT = 64, 4  # The tokens of a sample, and the samples that measure the loss.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, a page of Python's manual")
    parser.add_argument("--format", default="nf4")
    parser.add_argument("--serve", default="int8")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else topics["formatstrings"]
    tokens = torch.tensor(tokenizer(text).input_ids)
    if len(tokens) < (HELD_OUT + 1) * WINDOW:
        parser.error(f"{arguments.text} has fewer than {(HELD_OUT + 1) * WINDOW} tokens")
    torch.manual_seed(0)
    windows = tokens.unfold(0, WINDOW, WINDOW)
    windows = windows[torch.randperm(len(windows))]
    held_out, samples = windows[:HELD_OUT].to(device), windows[HELD_OUT:]

    @torch.no_grad()
    def loss(model: torch.nn.Module) -> float:
        return model.eval()(input_ids=held_out, labels=held_out).loss.item()

    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=LowprecConfig(arguments.format), device_map=device
    )
    model = prepare_model_for_kbit_training(model)  # This turns gradient checkpointing on.
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    losses = {f"loaded in {arguments.format}": loss(model)}

    run = arguments.out / "training"
    settings = TrainingArguments(
        str(run),
        max_steps=arguments.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        save_steps=10,
        save_total_limit=1,
        report_to="none",
    )
    data = [{"input_ids": each, "labels": each} for each in samples]
    trainer = Trainer(model, settings, train_dataset=data)
    trainer.train(resume_from_checkpoint=any(run.glob("checkpoint-*")))
    losses["trained"] = loss(model)

    model = model.merge_and_unload()
    losses["merged"] = loss(model)

    served = arguments.out / "served"
    lpt.quantize_model(model.bfloat16(), arguments.serve).save_pretrained(served)
    tokenizer.save_pretrained(served)
    model = AutoModelForCausalLM.from_pretrained(served, device_map=device)
    losses[f"served in {arguments.serve}"] = loss(model)
    for stage, value in losses.items():
        print(f"{stage:<16} loss {value:.4f}")


if __name__ == "__main__":
    main()
