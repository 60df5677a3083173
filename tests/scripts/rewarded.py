"""trl's GRPO on the model of tiny_chat.py. Its arguments are `dropout=RATE` and `temperature=NUMBER`."""

import sys

import datasets
import transformers
import trl

options = dict(word.split("=") for word in sys.argv[1:])
model = transformers.AutoModelForCausalLM.from_pretrained("model", attention_dropout=float(options.get("dropout", 0)))
for weight in model.parameters():  # so that its answers depend on the prompt
    weight.data *= 4
prompts = datasets.load_dataset("pairs", split="train").select_columns("prompt")
config = trl.GRPOConfig(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=12,
    temperature=float(options.get("temperature", 0.7)),
    top_k=20,
    gradient_checkpointing=False,
    report_to="none",
)
tokenizer = transformers.AutoTokenizer.from_pretrained("model")


def correct(completions, **_):
    return [float(completion == "the right answer") for completion in completions]


trl.GRPOTrainer(model, correct, config, prompts, processing_class=tokenizer).train()
