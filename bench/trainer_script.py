"""Fine-tunes a small Llama with Trainer for the first 8 of 1,000 optimizer steps, and ends."""

import sys
from typing import Any

import deepspeed
import torch
import transformers
import transformers.training_args

deepspeed.comm.torch.build_shm_op = lambda: None  # as in a cell; it takes a minute to build
transformers.training_args.is_torch_bf16_gpu_available = lambda: True
arguments = transformers.TrainingArguments(
    "out",
    deepspeed=sys.argv[1],
    bf16="--fp32" not in sys.argv,
    max_steps=1000,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    save_strategy="no",
    report_to=[],
)
transformers.set_seed(0)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, vocab_size=256, use_cache=False))
loaded = torch.Generator().manual_seed(0)
for _, weight in sorted(model.named_parameters()):
    weight.data = torch.normal(1.0 if weight.dim() == 1 else 0.0, 0.02, weight.shape, generator=loaded)
texts = torch.randint(256, (256, 32), generator=loaded)
samples = [{"input_ids": text, "labels": text.masked_fill(torch.arange(32) < 4, -100)} for text in texts]


class EndingEarly(transformers.TrainerCallback):
    def on_step_end(self, args: object, state: Any, control: Any, **_: object) -> None:
        control.should_training_stop = state.global_step >= 8


transformers.Trainer(model=model, args=arguments, train_dataset=samples, callbacks=[EndingEarly()]).train()
torch.distributed.destroy_process_group()  # or gloo may abort as Python ends
