"""An ordinary Trainer script. Its Llama is small and its text is made up, so that nothing is downloaded."""

import torch
from transformers import AutoModelForCausalLM, HfArgumentParser, LlamaConfig, Trainer, TrainingArguments, set_seed

VOCABULARY, LENGTH = 256, 32


def main() -> None:
    # First, so that at ZeRO-3 the model is built already partitioned.
    (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    set_seed(arguments.seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    model = AutoModelForCausalLM.from_config(config)
    texts = [{"input_ids": text, "labels": text} for text in torch.randint(VOCABULARY, (1000, LENGTH))]
    trainer = Trainer(model=model, args=arguments, train_dataset=texts)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
