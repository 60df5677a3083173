"""Writes ./model, a tiny Qwen2 with a tokenizer, and made-up samples for it into ./chats, ./pairs and ./alpaca."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

random.seed(0)
torch.manual_seed(0)
WORDS = ["one", "two", "three", "four", "five", "six", "cat", "dog", "runs", "sleeps", "red", "blue"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def text():
    return " ".join(random.choices(WORDS, k=random.randint(2, 16)))


def write(name, *records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(f"{json.dumps(each)}\n" for each in records))


shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
config = transformers.Qwen2Config(**shape, num_key_value_heads=2, vocab_size=328, eos_token_id=2, pad_token_id=0)
transformers.Qwen2ForCausalLM(config).save_pretrained("model")
tokenizer = tokenizers.ByteLevelBPETokenizer()
tokenizer.train_from_iterator([text() for _ in range(200)], vocab_size=320, special_tokens=SPECIAL)
tokenizer.save_model("model")
tokenizer.save("model/tokenizer.json")
tokens = {"eos_token": SPECIAL[2], "pad_token": SPECIAL[0]}
write("model/tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", "chat_template": TEMPLATE, **tokens})

samples = [(text(), text(), text()) for _ in range(300)]
turns = ([{"role": "user", "content": ask}, {"role": "assistant", "content": good}] for ask, good, _ in samples)
write("chats/train.jsonl", *({"messages": each} for each in turns))
write(
    "pairs/train.jsonl", *({"prompt": ask, "chosen": f" {good}", "rejected": f" {bad}"} for ask, good, bad in samples)
)
write("alpaca/train.jsonl", *({"instruction": ask, "input": "", "output": good} for ask, good, _ in samples))
write("alpaca/dataset_info.json", {"own": {"file_name": "train.jsonl"}})
