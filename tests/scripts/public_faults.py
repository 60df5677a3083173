"""Trainings that meet a publicly reported fault of a library, on the releases that have it. Run tiny_chat.py first."""

import sys

import torch
import transformers as hf
import zoo
from zoo import CAUSAL, IMAGES, SMALL, TWO_STACKS, fit, text, training, words


def unpadded():
    tokens = words(12, 13)
    return {"input_ids": tokens, "labels": tokens}


@training
def git_captions():
    """transformers 47394: the labels are shifted twice."""
    model = hf.GitForCausalLM(hf.GitConfig(vision_config=IMAGES, **SMALL, eos_token_id=2))
    fit(model, lambda: {**text(), "pixel_values": torch.randn(3, 16, 16)})


@training
def moonshine_speech():
    """transformers 46784: the labels are shifted twice."""
    layers = {
        f"{side}_num_{part}": 2 for side in ("encoder", "decoder") for part in ("hidden_layers", "attention_heads")
    }
    config = hf.MoonshineConfig(vocab_size=zoo.WORDS, hidden_size=32, intermediate_size=48, pad_token_id=0, **layers)
    fit(hf.MoonshineForConditionalGeneration(config), lambda: {"input_values": torch.randn(4000), "labels": words()})


@training
def mbart_causal():
    """transformers 27517: the labels are not shifted."""
    fit(hf.MBartForCausalLM(hf.MBartConfig(**TWO_STACKS)), text, zoo.collator(pad=1))


@training
def doge_sdpa():
    """transformers 48748: without padding, sdpa attends to later tokens."""
    fit(hf.DogeForCausalLM(hf.DogeConfig(**CAUSAL)), unpadded)


@training
def roformer_causal():
    """transformers 48745: the decoder attends to later tokens."""
    fit(hf.RoFormerForCausalLM(hf.RoFormerConfig(**SMALL, is_decoder=True)), text)


@training
def adapter_head():
    """transformers 48595: from_pretrained doesn't restore an adapter's modules_to_save."""
    import peft

    model = zoo.chat_model(hf.AutoModelForSequenceClassification)
    model.add_adapter(peft.LoraConfig(r=2, task_type="SEQ_CLS", modules_to_save=["score"], target_modules=["q_proj"]))
    fit(model, zoo.labelled)


@training
def compiled_state():
    """transformers 25205: a compiled model's names have a prefix, so the saved folder loads as a random model."""
    model = zoo.chat_model()
    compiled = torch.compile(model, backend="eager")
    fit(compiled, text, save_strategy="no", label_names="labels")
    model.save_pretrained("final", state_dict=compiled.state_dict())


@training
def pipeline_lora():
    """diffusers 6087: a pipeline's LoRA file has no alpha."""
    import diffusers
    import peft

    def save(model, folder):
        layers = peft.get_peft_model_state_dict(model)
        diffusers.StableDiffusionPipeline.save_lora_weights(folder, unet_lora_layers=layers)

    diffusers.UNet2DConditionModel.save_lora_adapter = save
    zoo.diffusion_lora()


@training
def padded_with_eos():
    """trl 3200: the end-of-text token is masked with the padding."""
    import trl

    tokenizer = hf.AutoTokenizer.from_pretrained("model")
    tokenizer.pad_token = tokenizer.eos_token
    settings = zoo.arguments(trl.SFTConfig)
    trl.SFTTrainer(zoo.chat_model(), settings, train_dataset=zoo.records("chats"), processing_class=tokenizer).train()


zoo.TRAININGS[sys.argv[1]]()
