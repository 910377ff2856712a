"""Generate text from a model whose weights stay packed.

python examples/generate.py [--model NAME] [--format nvfp4] [--device cpu] [PROMPT]
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from transformers import AutoTokenizer

import lowprec.torch as lpt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is gravity?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=40)
    arguments = parser.parse_args()

    model = lpt.from_pretrained(arguments.model, arguments.format, device_map=arguments.device)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = arguments.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)

    start = time.perf_counter()
    new = model.generate(tokens, max_new_tokens=arguments.tokens)[0, tokens.shape[1] :]
    rate = len(new) / (time.perf_counter() - start)
    print(tokenizer.decode(new, skip_special_tokens=True))
    print(f"{model.get_memory_footprint() / 1e6:.0f} MB of weights, {rate:.1f} tokens a second")


if __name__ == "__main__":
    main()
