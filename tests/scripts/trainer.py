"""Fine-tunes a tiny Llama with Trainer, and knows nothing of zeromatrix."""

import dataclasses

import torch
import transformers


@dataclasses.dataclass
class Options:
    lora: bool = False


options, arguments = transformers.HfArgumentParser(
    [Options, transformers.TrainingArguments]
).parse_args_into_dataclasses()
transformers.set_seed(3)
shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlamaConfig(
    **shape, vocab_size=200, attention_dropout=0.1, tie_word_embeddings=True, use_cache=False
)
model = transformers.LlamaForCausalLM(config)
if options.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["k_proj", "o_proj"], lora_dropout=0.05))
arguments.gradient_checkpointing, arguments.gradient_checkpointing_kwargs = True, {"use_reentrant": False}
texts = [{"input_ids": text, "labels": text} for text in torch.randint(200, (400, 24))]
trainer = transformers.Trainer(model=model, args=arguments, train_dataset=texts)
trainer.train()
trainer.save_model()
