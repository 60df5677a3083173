# The faults that were confirmed one by one, on a few releases each. Add one here, and run `nox -s generate`.
# docs/releases.md explains the keys.
faults:
  - cause: token-mean
    package: transformers
    features: accumulation=3 driver=trainer
    if: the micro-batches differ in how many tokens they have to predict
    effect: >-
      The loss is a mean of the micro-batches' means, so a token in a short sample weighs more than one in a long sample.
    seen: [4.45.2]
    not_seen: [4.49.0]
    found_by: "`parity`, on the axis `accumulation`"

  - cause: rank-mean
    package: transformers
    features: driver=trainer
    several_ranks: true
    if: the ranks differ in how many tokens they have to predict
    effect: >-
      The loss is a mean of the ranks' means, so the gradient changes with the number of ranks.
    seen: [4.53.3]
    not_seen: [4.54.1]
    found_by: "`parity`, on the axis `ranks`"

  - cause: init-skipped
    package: transformers
    features: stage=3
    if: the model is built from its config, with no weights loaded
    effect: >-
      ZeRO-3 skips the model's own initialization, so training starts from weights of the wrong scale.
    seen: [5.2.0]
    not_seen: [5.3.0]
    found_by: "`parity`, on the axis `stage`"

  - cause: buffers-not-loaded
    package: transformers
    features: stage=3
    if: the pretrained checkpoint holds buffers
    effect: >-
      At ZeRO-3, from_pretrained doesn't load the checkpoint's buffers, so you fine-tune another model than the one saved.
    seen: [5.5.4]
    not_seen: [5.6.0]
    found_by: "`parity`, on the axis `stage`"

  - cause: lara-mini-conversion
    package: transformers
    features: stage=3
    if: the architecture is lara_mini
    effect: At ZeRO-3, from_pretrained fails in the conversion of in_proj_qkv.
    crash: true
    seen: [5.27.1]
    found_by: "`parity`, in the first run"

  - cause: laguna-router-bias
    package: transformers
    if: the architecture is laguna
    effect: >-
      Below ZeRO-3, from_pretrained makes the routers' frozen e_score_correction_bias trainable, though it gets no gradient.
    seen: [5.27.1]
    found_by: "`parity`, on the axis `stage`"

  - cause: resume-order
    package: accelerate
    features: driver=accelerate
    if: it resumes inside an epoch after the first
    effect: >-
      After the resume the samples come in another order, so that epoch repeats some and never sees others.
    seen: [1.14.0]
    not_seen: [1.15.0]
    found_by: "`parity`, on the axis `restart`"

  - cause: lightning-accumulation
    package: lightning
    with_deepspeed: true
    if: it trains with Lightning and accumulate_grad_batches above 1
    effect: >-
      Lightning and DeepSpeed both divide the loss by accumulate_grad_batches, so the gradient is that many times too small.
    seen: [2.6.6]
    found_by: "`parity`, on the axis `accumulation`"

  - cause: lightning-resume
    package: lightning
    if: Lightning resumes inside an epoch, with a loader that keeps no state
    effect: After the resume that epoch's data starts anew, so its first samples are seen twice.
    seen: [2.6.6]
    found_by: "`parity`, on the axis `restart`"

  - cause: pipeline-gradient
    package: deepspeed
    features: accumulation=3
    several_ranks: true
    if: the model is a PipelineModule
    effect: >-
      The gradient is divided by gradient_accumulation_steps once more on its way to an earlier pipeline stage, so the
      first layers learn too slowly.
    seen: [0.18.5, 0.19.2]
    not_seen: [0.18.2, 0.19.3]
    found_by: a pipeline on two ranks at ZeRO-0, against plain PyTorch

  - cause: pipeline-sum
    package: deepspeed
    features: accumulation=3
    if: the model is a PipelineModule
    effect: >-
      A pipeline sums its micro-batches' gradients and doesn't average them, so the gradient is
      gradient_accumulation_steps times too large.
    seen: [0.16.0, 0.17.0, 0.18.2]
    not_seen: [0.18.5, 0.19.3]
    found_by: a pipeline on two ranks at ZeRO-0, against plain PyTorch

  - cause: pipeline-backward
    package: deepspeed
    features: stage=0
    several_ranks: true
    if: the model is a PipelineModule
    effect: "The backward pass stops with a RuntimeError: direct calls to tensor.backward() are not supported."
    crash: true
    seen: [0.18.3]
    not_seen: [0.18.2, 0.18.5]
    found_by: a pipeline on two ranks at ZeRO-0

  - cause: ulysses-epochs
    package: deepspeed
    several_ranks: true
    if: the data goes through UlyssesSPDataLoaderAdapter for several epochs
    effect: Every epoch after the first is empty, so training ends early with no error.
    seen: [0.17.4]
    not_seen: [0.16.9, 0.17.5]
    found_by: a run with sequence parallelism on two ranks. 0.16.9 has no such adapter

  - cause: pipeline-clipping
    package: deepspeed
    features: stage=0 clipping=on
    several_ranks: true
    if: the model is a PipelineModule in fp32
    effect: >-
      The norm for clipping counts only the first pipeline stage, so the clipped gradient is larger than
      gradient_clipping allows.
    seen: [0.20.3]
    found_by: the check `gradients`, and a pipeline on two ranks without zeromatrix

  - cause: pipeline-bf16-resume
    package: deepspeed
    features: stage=0 dtype=bf16 resume=midway
    if: the model is a PipelineModule
    effect: load_checkpoint stops with a KeyError as it loads the optimizer.
    crash: true
    seen: [0.20.3]
    found_by: the check `resume`, and a pipeline on two ranks without zeromatrix

  - cause: nvme-resume
    package: deepspeed
    features: stage=3 resume=midway
    if: offload_optimizer.device is nvme
    effect: After a resume Adam starts from empty moments, though the checkpoint holds them, and the loss jumps.
    seen: [0.20.3]
    found_by: the check `resume`, and a resume in a new process without zeromatrix

  - cause: universal-groups
    package: deepspeed
    features: stage=3 groups=several resume=midway
    if: the checkpoint is a universal one
    effect: >-
      Every parameter group gets the first one's settings, such as its weight decay, and all share one step counter.
    seen: [0.20.3]
    found_by: "`parity`, on the axis `restart`"

  - cause: ulysses-save
    package: deepspeed
    several_ranks: true
    if: it saves a checkpoint under Ulysses sequence parallelism
    effect: "save_checkpoint stops with an AttributeError: the mpu has no get_model_parallel_rank."
    crash: true
    seen: [0.17.4, 0.17.5]
    not_seen: [0.16.9, 0.20.3]
    found_by: the check `resume`. 0.16.9 has no such mpu

  - cause: eos-masked
    package: trl
    if: SFTTrainer pads with the end-of-text token
    effect: >-
      The end-of-text token is masked with the padding, so the model never learns to stop.
    seen: [0.16.0]
    not_seen: [0.16.1]
    found_by: "`parity`, in the check `targets`"

  - cause: packed-leak
    package: transformers
    if: samples are packed with only position_ids to mark them, without flash attention
    effect: >-
      Packed samples attend to each other.
    seen: [4.52.4]
    not_seen: [4.53.3]
    found_by: "`parity`, in the check `attention`"

  - cause: packed-leak-architectures
    package: transformers
    if: >-
      samples are packed with only position_ids to mark them, and the architecture is one of axk2, bart, big_bird,
      bigbird_pegasus, blenderbot, blenderbot-small, bloom, deepseek_v32, deepseek_v4, falcon_h1, falcon_mamba,
      glm_moe_dsa, hy_v4, inkling2_loop_text, inkling2_text, inkling_text, jamba, kimi_linear, lara_mini, lfm3, mamba,
      marian, mbart, megatron-bert, minimax, mpt, mvp, nemotron_h, olmo_hybrid, openai-gpt, pegasus, plbart, prophetnet,
      qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text, qwen3_next, qwen4, qwen4_moe, qwen4_moe_text, qwen4_text,
      recurrent_gemma, rembert, roformer, rwkv, trocr, xlm, xlstm, zaya
    effect: >-
      A packed sample depends on the one before it. That was seen with the kernels that run on a CPU.
    seen: [5.27.1]
    found_by: "`parity`, in the check `attention`"

  - cause: left-padding-leak
    package: transformers
    if: rows are padded on the left, and the architecture is recurrent_gemma, rwkv or xlstm
    effect: >-
      The output depends on the masked padding.
    seen: [5.27.1]
    found_by: "`parity`, in the check `attention`"

  - cause: doge-sees-later-tokens
    package: transformers
    if: the architecture is doge, with sdpa and a batch without padding
    effect: >-
      Each position attends to later tokens, so the model can read its answer.
    seen: [5.11.0]
    not_seen: [5.27.1]
    found_by: "`parity`, in the check `attention`"

  - cause: roformer-sees-later-tokens
    package: transformers
    if: RoFormer is trained as a causal model
    effect: >-
      Each position attends to later tokens, so the model can read its answer.
    seen: [5.11.0]
    not_seen: [5.27.1]
    found_by: "`parity`, in the check `attention`"

  - cause: labels-shifted-twice
    package: transformers
    if: the architecture is git or moonshine
    effect: >-
      The model is trained to predict the token after the next.
    seen: [5.11.0]
    not_seen: [5.27.1]
    found_by: "`parity`, in the check `targets`"

  - cause: mbart-labels-not-shifted
    package: transformers
    if: MBartForCausalLM is given its input as its labels
    effect: >-
      The model doesn't shift the labels, and learns to copy its input.
    seen: [5.11.0]
    found_by: "`parity`, in the check `targets`"

  - cause: vision-no-grad
    package: transformers
    if: a LoRA on Qwen2.5-VL's vision tower is trained with gradient checkpointing
    effect: >-
      The vision tower's adapter gets no gradient.
    seen: [4.57.6]
    not_seen: [5.0.0]
    found_by: "`parity`, in the check `trained`"

  - cause: rope-bf16
    package: transformers
    if: a Llama is trained on long samples under bf16 autocast
    effect: >-
      The rotary angles are computed in bf16, so that late positions get wrong ones.
    seen: [4.38.1]
    not_seen: [4.38.2]
    found_by: "`parity`, on the axis `precision`"

  - cause: adapter-head-not-loaded
    package: transformers
    if: an adapter with modules_to_save is loaded by the model's own from_pretrained
    effect: >-
      The trained head is not restored.
    seen: [5.11.0]
    found_by: "`parity`, on the axis `reload`"

  - cause: epochs-short
    package: transformers
    features: accumulation=3 driver=trainer
    if: an epoch's batches don't divide by the accumulation
    effect: >-
      Trainer ends each epoch before its last samples, and takes fewer steps.
    seen: [4.51.3]
    not_seen: [4.52.4]
    found_by: "`parity`, on the axis `accumulation`"

  - cause: renamed-weights-not-resumed
    package: transformers
    if: >-
      Trainer resumes without DeepSpeed, and the model's weights have other names in its files, as Mixtral's experts,
      ViT, LLaVA and PaliGemma do
    effect: >-
      Those weights are not loaded, and the training goes on from the values that the script starts with.
    seen: [5.17.0, 5.27.1]
    found_by: "`parity`, on the axis `restart`"

  - cause: gemma4-accumulation
    package: transformers
    features: accumulation=3 driver=trainer
    if: the architecture is Gemma 4
    effect: >-
      With an accumulation of 2, the gradient is half of what it should be.
    seen: [5.5.0]
    found_by: "a run without zeromatrix"

  - cause: ddp-accumulation
    package: transformers
    features: accumulation=3
    if: Trainer accumulates under DDP
    effect: >-
      The loss is divided by the accumulation once too often.
    seen: [5.3.0]
    found_by: "`parity`, on the axis `stage`"

  - cause: lora-alpha
    package: diffusers
    if: a LoRA's alpha differs from its rank
    effect: >-
      The saved LoRA loses its alpha, and loads with another strength than it was trained with.
    seen: [0.33.1]
    not_seen: [0.34.0]
    found_by: "`parity`, on the axis `reload`"

  - cause: ranks-overlap
    package: lightning
    several_ranks: true
    if: Lightning shuffles for DDP, and the script sets no global seed
    effect: >-
      The ranks shuffle differently, so an epoch repeats some samples and never sees others.
    seen: [2.0.2]
    not_seen: [2.0.3]
    found_by: "`parity`, in the check `sampling`"

  - cause: axolotl-accumulation
    package: axolotl
    features: accumulation=3
    if: it trains with axolotl
    effect: >-
      The gradient changes with the accumulation.
    seen: [0.19.0]
    found_by: "a run without zeromatrix"

  - cause: fsdp2-gloo-gradient
    package: torch
    several_ranks: true
    if: it trains with FSDP2 on gloo, as on a CPU
    effect: >-
      The gradient is doubled. A job on GPUs doesn't use gloo.
    seen: [2.8.0]
    not_seen: [2.13.0]
    found_by: "a run without zeromatrix"
