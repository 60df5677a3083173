"""A Hugging Face model as a workload: Llama's architecture at a small size, so that nothing is downloaded."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

VOCABULARY = 256


def model() -> torch.nn.Module:
    # For a model of your own: AutoModelForCausalLM.from_pretrained(NAME), or AutoConfig with fewer layers.
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config)


def batch() -> dict[str, torch.Tensor]:
    """With labels, the model's output carries its own loss."""
    tokens = torch.randint(VOCABULARY, (2, 32))
    return {"input_ids": tokens, "labels": tokens}
