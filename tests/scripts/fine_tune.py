"""Fine-tunes a small language model with Trainer, on padded samples with a masked prompt.

The variable PLANT holds code that runs before Trainer is made.
"""

import dataclasses
import os

import torch
import transformers


@dataclasses.dataclass
class Options:
    model: str = "llama"
    # The model is then built by its family's own initialisation, and not loaded.
    from_config: bool = False
    lora: bool = False
    dropout: float = 0.0


SHAPE = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
FAMILIES = {
    "llama": {},
    "qwen2": {"num_key_value_heads": 2},
    "gpt_neox": {},
    "phi3": {"pad_token_id": 0, "eos_token_id": 2},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 4},
}
parser = transformers.HfArgumentParser([Options, transformers.TrainingArguments])
options, arguments = parser.parse_args_into_dataclasses()
fixed = torch.Generator().manual_seed(11)
transformers.set_seed(4)
if options.model in FAMILIES:
    settings = {**SHAPE, **FAMILIES[options.model], "vocab_size": 160, "attention_dropout": options.dropout}
    config = transformers.AutoConfig.for_model(options.model, **settings, use_cache=False, tie_word_embeddings=True)
    if options.from_config:
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)
        for _, weight in sorted(model.named_parameters()):
            if weight.dim() > 1:
                weight.data = 0.05 * torch.randn(weight.shape, generator=fixed)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
if options.lora:
    import peft

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], lora_dropout=options.dropout)
    model = peft.get_peft_model(model, lora)


def sample():
    start, length = torch.randint(140, (), generator=fixed), 8 if torch.rand((), generator=fixed) < 0.7 else 40
    return {"input_ids": 3 + (start + 11 * torch.arange(length)) % 140}


def collate(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in samples], batch_first=True)
    labels = torch.where(tokens > 0, tokens, -100)
    labels[:, :3] = -100
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": labels}


samples = [sample() for _ in range(300)]
exec(os.environ.get("PLANT", ""))
transformers.Trainer(model=model, args=arguments, train_dataset=samples, data_collator=collate).train()
