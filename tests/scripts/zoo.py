"""Correct trainings of many kinds, each as its library's own examples do it. Run tiny_chat.py first.

The first argument names the training. The others go to Trainer.
"""

import sys

import torch
import transformers as hf

WORDS, SAMPLES = 200, 64
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL = {**TEXT, "vocab_size": WORDS}
CAUSAL = {**SMALL, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TWO_STACKS = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
TWO_STACKS |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": WORDS}
IMAGES = {**TEXT, "image_size": 16, "patch_size": 8}
TRAININGS = {}
hf.set_seed(0)


def training(function):
    TRAININGS[function.__name__] = function
    return function


def words(least=6, most=20):
    return torch.cat([torch.randint(10, WORDS, (int(torch.randint(least, most, ())),)), torch.tensor([2])])


def padded(rows, value=0, side="right"):
    return torch.nn.utils.rnn.pad_sequence(list(rows), True, value, side)


def collator(side="right", pad=0):
    def collate(samples):
        batch = {}
        for name in samples[0]:
            values = [torch.as_tensor(sample[name]) for sample in samples]
            is_ragged = values[0].dim() == 1 and not values[0].is_floating_point()
            batch[name] = padded(values, -100 if name == "labels" else pad, side) if is_ragged else torch.stack(values)
        if "input_ids" in batch:
            batch["attention_mask"] = padded((torch.ones_like(sample["input_ids"]) for sample in samples), 0, side)
        return batch

    return collate


def arguments(kind=hf.TrainingArguments, **more):
    usual = ["--output_dir=out", "--per_device_train_batch_size=4", "--learning_rate=1e-3", "--report_to=none"]
    usual += [] if "--deepspeed" in sys.argv else ["--use_cpu"]
    words = [*usual, *(f"--{name}={value}" for name, value in more.items()), *sys.argv[2:]]
    return hf.HfArgumentParser(kind).parse_args_into_dataclasses(words)[0]


def fit(model, sample, collate=None, kind=hf.Trainer, **more):
    data = [sample() for _ in range(SAMPLES)]
    settings = arguments(remove_unused_columns=False, **more)
    trainer = kind(model, settings, data_collator=collate or collator(), train_dataset=data, eval_dataset=data[:4])
    trainer.train()
    trainer.evaluate()
    trainer.save_model()


def text(prompt=0):
    tokens = words()
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(len(tokens)) < prompt, -100)}


def pair():
    return {"input_ids": words(), "labels": words()}


def labelled():
    return {"input_ids": words(), "labels": torch.randint(2, ())}


def picture(size=16):
    return {"pixel_values": torch.randn(3, size, size), "labels": torch.randint(2, ())}


def masked():
    tokens = words()
    hidden = torch.rand(len(tokens)) < 0.3
    hidden[1] = True
    kept = torch.rand(len(tokens)) < 0.1
    return {"input_ids": tokens.masked_fill(hidden & ~kept, 4), "labels": tokens.masked_fill(~hidden, -100)}


def chat_model(kind=hf.AutoModelForCausalLM, **options):
    return kind.from_pretrained("model", **options)


def records(name):
    import datasets

    return datasets.load_dataset("json", data_files=f"{name}/train.jsonl", split="train")


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**CAUSAL))


@training
def causal_checkpointed():
    fit(llama(), lambda: text(3), gradient_checkpointing=True)


@training
def causal_left_padded_with_eos():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=WORDS, eos_token_id=2))
    fit(model, text, collator("left", pad=2))


@training
def causal_packed():
    model = llama()
    model.config.use_cache = False
    fit(model, lambda: {"input_ids": words().tolist()}, hf.DataCollatorWithFlattening())


@training
def causal_smoothed():
    fit(llama(), text, label_smoothing_factor=0.1)


@training
def sliding_window():
    fit(hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**CAUSAL, head_dim=16, sliding_window=4)), text)


@training
def state_space():
    fit(
        hf.MambaForCausalLM(hf.MambaConfig(hidden_size=32, num_hidden_layers=2, vocab_size=WORDS, eos_token_id=2)), text
    )


@training
def experts():
    config = hf.MixtralConfig(**CAUSAL, num_local_experts=64, num_experts_per_tok=2, output_router_logits=True)
    fit(hf.MixtralForCausalLM(config), text)


@training
def idle_experts():
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 64}
    config = hf.SwitchTransformersConfig(**shape, **sparse, vocab_size=WORDS, decoder_start_token_id=0, eos_token_id=2)
    fit(hf.SwitchTransformersForConditionalGeneration(config), pair)


@training
def masked_bert():
    fit(hf.BertForMaskedLM(hf.BertConfig(**SMALL)), masked)


@training
def masked_modernbert():
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
    fit(hf.ModernBertForMaskedLM(hf.ModernBertConfig(**SMALL, **tokens)), masked)


@training
def translation_t5():
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(**shape, vocab_size=WORDS, decoder_start_token_id=0, eos_token_id=2)
    fit(hf.T5ForConditionalGeneration(config), pair)


@training
def denoising_bart():
    def sample():
        tokens = words()
        return {"input_ids": tokens.masked_fill(torch.rand(len(tokens)) < 0.1, 4), "labels": tokens}

    fit(hf.BartForConditionalGeneration(hf.BartConfig(**TWO_STACKS)), sample, collator(pad=1))


@training
def classification():
    fit(hf.BertForSequenceClassification(hf.BertConfig(**SMALL)), labelled)


@training
def frozen_backbone():
    model = hf.RobertaForSequenceClassification(hf.RobertaConfig(**SMALL))
    model.roberta.requires_grad_(False)
    fit(model, labelled, collator(pad=1))


@training
def tagging():
    def sample():
        tokens = words()
        return {"input_ids": tokens, "labels": tokens % 2}

    fit(hf.DebertaV2ForTokenClassification(hf.DebertaV2Config(**SMALL)), sample)


@training
def answering():
    model = hf.ElectraForQuestionAnswering(hf.ElectraConfig(**SMALL, embedding_size=16))
    fit(model, lambda: {"input_ids": words(), "start_positions": 1, "end_positions": 3})


@training
def lora_classifier():
    import peft

    config = peft.LoraConfig(task_type="SEQ_CLS", r=2)
    fit(peft.get_peft_model(chat_model(hf.AutoModelForSequenceClassification), config), labelled)


@training
def prompt_tuning():
    import peft

    fit(peft.get_peft_model(chat_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)), text)


@training
def merged_dora():
    import peft

    model = peft.get_peft_model(chat_model(), peft.LoraConfig(r=2, use_dora=True, target_modules="all-linear"))
    fit(model, text, label_names="labels")
    model.merge_and_unload().save_pretrained("merged")


@training
def vision_transformer():
    fit(hf.ViTForImageClassification(hf.ViTConfig(**IMAGES)), picture)


@training
def vision_resnet():
    fit(
        hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])), picture
    )


@training
def vision_masked():
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 2}
    model = hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**IMAGES, **decoder, decoder_intermediate_size=32))
    fit(model, lambda: {"pixel_values": torch.randn(3, 16, 16)})


@training
def audio_ctc():
    convolutions = {
        "conv_dim": [8, 8],
        "conv_kernel": [10, 3],
        "conv_stride": [5, 2],
        "num_conv_pos_embedding_groups": 2,
    }
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **convolutions, num_conv_pos_embeddings=8))
    model.freeze_feature_encoder()
    fit(model, lambda: {"input_values": torch.randn(800), "labels": words()})


@training
def audio_whisper():
    tokens = {"pad_token_id": 2, "eos_token_id": 2, "bos_token_id": 1, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(**TWO_STACKS, **tokens, num_mel_bins=8, max_source_positions=16)
    fit(hf.WhisperForConditionalGeneration(config), lambda: {"input_features": torch.randn(8, 32), "labels": words()})


def captioned(image_tokens):
    tokens = torch.cat([torch.full((image_tokens,), 5), words(9)])
    is_prefix = torch.arange(len(tokens)) < image_tokens + 3
    return {"input_ids": tokens, "labels": tokens.masked_fill(is_prefix, -100), "pixel_values": torch.randn(3, 16, 16)}


@training
def llava():
    parts = {"vision_config": hf.CLIPVisionConfig(**IMAGES), "text_config": hf.LlamaConfig(**CAUSAL)}
    model = hf.LlavaForConditionalGeneration(hf.LlavaConfig(**parts, image_token_index=5, image_seq_length=4))
    fit(model, lambda: captioned(4))


@training
def prefix_paligemma():
    def sample():
        sample = captioned(4)
        return {**sample, "token_type_ids": (sample["labels"] >= 0).long()}

    vision = hf.SiglipVisionConfig(**IMAGES, vision_use_head=False)
    parts = {"vision_config": vision, "text_config": hf.GemmaConfig(**CAUSAL, head_dim=16)}
    config = hf.PaliGemmaConfig(**parts, image_token_index=5, projection_dim=32, hidden_size=32, vocab_size=WORDS)
    fit(hf.PaliGemmaForConditionalGeneration(config), sample)


@training
def contrastive_clip():
    def collate(samples):
        return {**collator()(samples), "return_loss": True}

    config = hf.CLIPConfig(text_config={**SMALL, "eos_token_id": 2}, vision_config=IMAGES, projection_dim=16)
    fit(hf.CLIPModel(config), lambda: {"input_ids": words(), "pixel_values": torch.randn(3, 16, 16)}, collate)


@training
def embeddings():
    class Contrasting(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            mask = inputs["attention_mask"][..., None]
            one, other = ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1) for _ in range(2))
            return torch.nn.functional.cross_entropy(one @ other.T, torch.arange(len(one)))

    fit(hf.BertModel(hf.BertConfig(**SMALL)), lambda: {"input_ids": words()}, kind=Contrasting)


@training
def distillation():
    teacher = llama().eval()

    class Distilling(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model(**inputs)
            with torch.no_grad():
                wanted = teacher(**inputs).logits.softmax(-1)
            soft = -(wanted * output.logits.log_softmax(-1)).sum(-1)[inputs["attention_mask"].bool()].mean()
            return (soft + output.loss, output) if return_outputs else soft + output.loss

    fit(llama(), text, kind=Distilling)


def with_trl(name, data, model=None, **options):
    import trl

    settings = arguments(getattr(trl, f"{name}Config"))
    trainer = getattr(trl, f"{name}Trainer")(
        model or chat_model(), args=settings, train_dataset=records(data), **options
    )
    trainer.train()
    trainer.save_model()


@training
def trl_sft():
    import peft

    with_trl("SFT", "chats", peft_config=peft.LoraConfig(r=2))


@training
def trl_dpo():
    with_trl("DPO", "pairs")


@training
def trl_reward():
    with_trl("Reward", "pairs", chat_model(hf.AutoModelForSequenceClassification, num_labels=1))


def denoise(model, *conditions):
    import diffusers.training_utils

    schedule, average = diffusers.DDPMScheduler(), diffusers.training_utils.EMAModel(model.parameters())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    model.train()
    for images in torch.utils.data.DataLoader(torch.randn(48, 4, 8, 8), 4, shuffle=True):
        noise, times = torch.randn_like(images), torch.randint(1000, (4,))
        guess = model(schedule.add_noise(images, noise, times), times, *conditions).sample
        torch.nn.functional.mse_loss(guess, noise).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
    return average


UNET = {"sample_size": 8, "in_channels": 4, "out_channels": 4, "block_out_channels": (16, 32), "layers_per_block": 1}
UNET |= {"norm_num_groups": 4, "attention_head_dim": 4}


@training
def diffusion_with_ema():
    import diffusers.training_utils

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(**UNET, **blocks)
    denoise(model).copy_to(model.parameters())
    model.save_pretrained("out")


@training
def diffusion_lora():
    import diffusers.training_utils
    import peft

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    diffusers.UNet2DConditionModel(**UNET, **blocks, cross_attention_dim=16).save_pretrained("unet")
    model = diffusers.UNet2DConditionModel.from_pretrained("unet").requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=16, target_modules=["to_q", "to_v"]))
    denoise(model, torch.randn(4, 3, 16))
    model.save_lora_adapter("out")


if __name__ == "__main__":
    TRAININGS[sys.argv[1]]()
