# The faults that the features suite finds in DeepSpeed. `nox -s releases` measures `seen` and writes this file.
# It keeps `effect`, `several_ranks`, `on_cpu` and `unless_set`, which are yours to write; see docs/releases.md.
torch: 2.8.0
searched: {0.16.9: fp32 and fp16, 0.20.4: every dtype}
releases: [0.16.0, 0.16.1, 0.16.2, 0.16.3, 0.16.4, 0.16.5, 0.16.6, 0.16.7, 0.16.8, 0.16.9, 0.17.0, 0.17.1, 0.17.2,
  0.17.3, 0.17.4, 0.17.5, 0.17.6, 0.18.0, 0.18.1, 0.18.2, 0.18.3, 0.18.4, 0.18.5, 0.18.6, 0.18.7, 0.18.8, 0.18.9,
  0.19.0, 0.19.1, 0.19.2, 0.19.3, 0.19.4, 0.19.5, 0.19.6, 0.19.7, 0.19.8, 0.19.9, 0.20.2, 0.20.3, 0.20.4]
cases:
- accumulation=3 driver=trainer
- accumulation=3 loss=bypass
- accumulation=3 offload=optimizer
- checkpointing=reentrant driver=loss.backward
- clipping=on model=moe
- dtype=bf16 accumulation_dtype=fp32 model=moe
- dtype=bf16 model=buffer
- dtype=bf16 model=moe
- dtype=bf16 optimizer=muon given=named resume=midway
- dtype=fp16 accumulation_dtype=fp32 model=moe
- dtype=fp16 model=buffer
- dtype=fp16 model=moe
- dtype=fp16 optimizer=muon given=named resume=midway
- export=shards
- groups=several scheduler=warmupcosinelr
- groups=several scheduler=warmuplr
- model=moe resume=midway
- offload=optimizer model=unused
- optimizer=adagrad groups=several
- optimizer=adagrad groups=several offload=optimizer
- optimizer=adagrad scheduler=torch
- optimizer=adagrad scheduler=torch resume=midway
- optimizer=muon given=named
- optimizer=muon given=named groups=several
- optimizer=muon given=named offload=optimizer
- scheduler=warmupcosinelr
- scheduler=warmupcosinelr model=moe
- scheduler=warmupdecaylr
- scheduler=warmuplr
- stage=0 dtype=bf16
- stage=0 dtype=bf16 clipping=on model=moe
- stage=0 dtype=bf16 model=reused checkpointing=reentrant
- stage=0 dtype=bf16 optimizer=adagrad
- stage=0 dtype=bf16 optimizer=adagrad resume=midway
- stage=0 dtype=bf16 optimizer=adamw
- stage=0 dtype=fp16
- stage=0 dtype=fp16 clipping=on model=moe
- stage=0 dtype=fp16 optimizer=adagrad
- stage=0 dtype=fp16 optimizer=adagrad resume=midway
- stage=0 dtype=fp16 optimizer=adamw
- stage=1 accumulation=3 overlap_comm=on model=unused
- stage=1 contiguous_gradients=off
- stage=1 contiguous_gradients=off driver=loss.backward
- stage=1 contiguous_gradients=off model=moe
- stage=1 dtype=bf16 accumulation_dtype=fp32
- stage=1 dtype=bf16 accumulation_dtype=fp32 export=state_dict
- stage=1 dtype=bf16 accumulation_dtype=fp32 offload=optimizer
- stage=1 dtype=bf16 accumulation_dtype=fp32 offload=optimizer overlap_comm=on
- stage=1 dtype=bf16 accumulation_dtype=fp32 optimizer=adagrad
- stage=1 dtype=fp16 accumulation_dtype=fp32
- stage=1 dtype=fp16 accumulation_dtype=fp32 export=state_dict
- stage=1 dtype=fp16 accumulation_dtype=fp32 offload=optimizer overlap_comm=on
- stage=1 model=frozen export=state_dict
- stage=1 model=moe
- stage=1 optimizer=adagrad model=moe
- stage=2 accumulation=3
- stage=2 contiguous_gradients=off
- stage=2 model=moe
- stage=2 optimizer=adagrad model=moe
- stage=3 buckets=small model=reused checkpointing=reentrant
- stage=3 dtype=bf16 init=zero.Init model=adapters
- stage=3 dtype=fp16 init=zero.Init model=adapters
- stage=3 model=frozen checkpointing=nonreentrant
- stage=3 model=reused checkpointing=reentrant
- stage=3 model=unused
- stage=3 optimizer=adagrad resume=midway
faults:
- cause: stage=2 accumulation=3
  effect: 'Gradient accumulation is lost: a step uses only a part of its micro-batches.'
  seen:
    0.17.6 to 0.18.2: [2]
- cause: contiguous_gradients=off
  effect: Gradients are not averaged over the ranks.
  several_ranks: true
  seen:
    0.16.0 to 0.18.6: [1, 2]
    0.19.0 to 0.19.7: [1, 2]
- cause: stage=0 dtype=bf16
  effect: The update in bf16 is wrong, and on some releases the weights hardly move.
  seen:
    0.17.6 to 0.18.5: [0]
- cause: stage=0 dtype=fp16
  effect: The loss is not scaled but its gradient is unscaled, so the gradient is too small by the whole loss scale.
  seen:
    0.18.3 to 0.20.4: [0]
- cause: export=shards
  effect: A sharded export holds garbage in the place of the weights.
  seen:
    0.16.0: [1, 2, 3]
- cause: stage=3 model=unused
  effect: A weight that a step doesn't use is updated with the gradient of an earlier step.
  seen:
    0.16.0 to 0.19.9: [3]
- cause: scheduler=warmuplr
  effect: WarmupLR ignores the optimizer's learning rate, and rises to 0.001.
  unless_set: scheduler.params.warmup_max_lr
  seen:
    0.16.0 to 0.17.1: [0, 1, 2, 3]
- cause: accumulation=3 driver=trainer
  effect: The loss is divided by the number of accumulation steps twice, so the gradient is that many times too
    small.
  seen:
    0.18.3: [0, 1, 2, 3]
- cause: accumulation=3 loss=bypass
  effect: A loss term that bypasses the engine's output is not divided by the number of accumulation steps, so it
    weighs that many times too much.
  seen:
    0.18.3 to 0.19.5: [0, 1, 2, 3]
- cause: stage=2 accumulation=3 offload=optimizer
  effect: With the optimizer offloaded, gradient accumulation drops micro-batches.
  seen:
    0.16.0 to 0.17.5: [2]
    0.18.3 to 0.18.9: [2]
- cause: stage=1 checkpointing=reentrant driver=loss.backward
  effect: The update is wrong when loss.backward() passes through a reentrant checkpoint.
  seen:
    0.18.3 to 0.18.4: [1]
- cause: stage=0 clipping=on model=moe
  effect: With experts, gradients are clipped by a wrong norm.
  several_ranks: true
  seen:
    0.16.0 to 0.19.9: [0]
- cause: stage=1 contiguous_gradients=off model=moe
  effect: The experts' gradients are reduced wrongly.
  several_ranks: true
  seen:
    0.19.8 to 0.20.4: [1]
- cause: stage=1 dtype=bf16 accumulation_dtype=fp32
  effect: 'The update is wrong: the weights hardly move, or gradients are not averaged over the ranks.'
  seen:
    0.18.3 to 0.18.9: [1]
- cause: dtype=bf16 model=buffer
  effect: The model's fp32 buffers are rounded to bf16, which makes rotary embeddings wrong at distant positions.
  seen:
    0.16.0 to 0.17.5: [0, 1, 2, 3]
    0.17.6 to 0.18.5: [1, 2, 3]
    0.18.6 to 0.19.1: [0, 1, 2, 3]
- cause: stage=0 dtype=bf16 optimizer=adamw
  effect: The optimizer takes one step with a zero gradient as it starts, so Adam's first updates are off.
  seen:
    0.18.6 to 0.20.4: [0]
- cause: stage=1 dtype=fp16 accumulation_dtype=fp32
  effect: Gradients that are accumulated in fp32 are not averaged over the ranks.
  several_ranks: true
  seen:
    0.16.0 to 0.18.6: [1]
    0.19.0 to 0.19.7: [1]
- cause: dtype=fp16 model=buffer
  effect: The model's fp32 buffers are rounded to fp16, which makes rotary embeddings wrong at distant positions.
  seen:
    0.16.0 to 0.16.7: [1, 2, 3]
    0.16.8 to 0.18.2: [0, 1, 2, 3]
    0.18.3 to 0.19.1: [1, 2, 3]
- cause: stage=0 dtype=fp16 optimizer=adamw
  effect: The optimizer takes one step with a zero gradient as it starts, so Adam's first updates are off.
  seen:
    0.16.8 to 0.18.2: [0]
- cause: groups=several scheduler=warmupcosinelr
  effect: WarmupCosineLR gives every parameter group but the first a wrong learning rate.
  seen:
    0.16.0 to 0.18.9: [0, 1, 2, 3]
- cause: groups=several scheduler=warmuplr
  effect: WarmupLR gives every parameter group the learning rate of the first.
  unless_set: scheduler.params.warmup_max_lr
  seen:
    0.17.2 to 0.19.3: [0, 1, 2, 3]
- cause: stage=1 model=frozen export=state_dict
  effect: The export lacks the frozen weights.
  seen:
    0.16.0 to 0.20.4: [1]
- cause: offload=optimizer model=unused
  effect: With the optimizer offloaded, a weight that a step doesn't use is updated with the gradient of an earlier
    step.
  seen:
    0.16.0 to 0.19.9: [1, 2]
- cause: optimizer=adagrad scheduler=torch
  effect: DeepSpeed makes Adagrad anew, so the scheduler no longer changes its learning rate.
  seen:
    0.16.0 to 0.19.9: [1, 2, 3]
- cause: optimizer=muon given=named
  effect: Muon's update is wrong.
  seen:
    0.17.6 to 0.18.6: [0, 1, 2]
    0.18.7 to 0.18.9: [0]
    0.19.0 to 0.19.2: [0, 1, 2]
    0.19.3 to 0.19.6: [0]
    0.19.7: [1, 2]
- cause: scheduler=warmupcosinelr model=moe
  effect: WarmupCosineLR gives the experts a wrong learning rate.
  seen:
    0.16.0 to 0.18.9: [0, 1, 2]
- cause: stage=1 accumulation=3 overlap_comm=on model=unused
  effect: A gradient is not averaged over the ranks if the last micro-batch doesn't use its weight.
  several_ranks: true
  seen:
    0.16.0 to 0.18.6: [1]
    0.19.0 to 0.20.4: [1]
- cause: stage=1 dtype=bf16 accumulation_dtype=fp32 offload=optimizer
  effect: Offloaded gradients that are accumulated in fp32 are not averaged over the ranks.
  several_ranks: true
  seen:
    0.16.0 to 0.18.2: [1]
    0.19.0 to 0.19.7: [1]
- cause: stage=0 dtype=bf16 clipping=on model=moe
  effect: In bf16 the experts are left out of the norm that gradients are clipped by.
  seen:
    0.20.2 to 0.20.4: [0]
- cause: stage=0 dtype=bf16 model=reused checkpointing=reentrant
  effect: In bf16, a reused layer gets a wrong gradient under reentrant checkpointing.
  seen:
    0.16.5 to 0.17.0: [0]
- cause: optimizer=adagrad scheduler=torch resume=midway
  effect: After a resume, Adagrad with a scheduler takes other steps than it would have taken.
  seen:
    0.20.2 to 0.20.4: [1, 2, 3]
- cause: optimizer=muon given=named groups=several
  effect: Muon ignores the learning rates of the parameter groups.
  seen:
    0.19.3 to 0.19.6: [1, 2]
- cause: optimizer=muon given=named offload=optimizer
  effect: With the optimizer offloaded, Muon's update is wrong.
  seen:
    0.18.7 to 0.18.9: [1, 2]
- cause: stage=1
  effect: 'Training stops with a RuntimeError: a view of the weights is being modified in place.'
  crash: true
  several_ranks: true
  on_cpu: true
  seen:
    0.18.7 to 0.18.9: [1, 2]
- cause: stage=0 dtype=fp16
  effect: 'The backward pass stops with an AssertionError: float16 is an unsupported grad type.'
  crash: true
  on_cpu: true
  seen:
    0.16.0 to 0.16.7: [0]
- cause: checkpointing=reentrant driver=loss.backward
  effect: loss.backward() stops with a RuntimeError or an AttributeError at a reentrant checkpoint.
  crash: true
  seen:
    0.18.3 to 0.18.4: [2, 3]
- cause: stage=1 contiguous_gradients=off driver=loss.backward
  effect: 'Training stops with KeyError: 0.'
  crash: true
  seen:
    0.18.3 to 0.18.4: [1]
- cause: stage=0 dtype=bf16 model=moe
  effect: 'With experts in bf16, training stops with a TypeError: data must be a sequence.'
  crash: true
  seen:
    0.16.0 to 0.17.5: [0]
- cause: stage=0 dtype=bf16 optimizer=adagrad
  effect: 'Adagrad in bf16 stops with KeyError: ''sum''.'
  crash: true
  seen:
    0.16.0 to 0.20.4: [0]
- cause: stage=0 dtype=fp16 optimizer=adagrad
  effect: 'Adagrad in fp16 stops with KeyError: ''sum''.'
  crash: true
  seen:
    0.16.8 to 0.20.4: [0]
- cause: stage=3 model=frozen checkpointing=nonreentrant
  effect: Frozen weights are released before they are recomputed, so the backward pass stops with a CheckpointError.
  crash: true
  seen:
    0.16.0 to 0.19.2: [3]
- cause: stage=0 model=moe resume=midway
  effect: 'A checkpoint with experts can''t be loaded: it stops with KeyError: ''optimizer''.'
  crash: true
  seen:
    0.16.0 to 0.19.2: [0]
- cause: stage=3 model=reused checkpointing=reentrant
  effect: A reused layer's gradient is made twice, and the backward pass stops with an AssertionError.
  crash: true
  seen:
    0.16.0 to 0.20.4: [3]
- cause: optimizer=adagrad groups=several
  effect: DeepSpeed makes Adagrad anew without its parameter groups, and stops with an IndexError.
  crash: true
  seen:
    0.16.0 to 0.19.9: [1, 2, 3]
- cause: optimizer=adagrad model=moe
  effect: Adagrad with experts stops with an IndexError.
  crash: true
  seen:
    0.16.0 to 0.19.9: [1, 2]
- cause: stage=3 optimizer=adagrad resume=midway
  effect: 'Adagrad''s checkpoint can''t be loaded: a parameter group doesn''t match in size.'
  crash: true
  seen:
    0.16.0 to 0.19.9: [3]
- cause: stage=1 dtype=bf16 accumulation_dtype=fp32 export=state_dict
  effect: zero_to_fp32 can't read the checkpoint that the bf16 optimizer saves.
  crash: true
  seen:
    0.16.0 to 0.20.4: [1]
- cause: stage=1 dtype=bf16 accumulation_dtype=fp32 model=moe
  effect: 'With experts and fp32 accumulation, training stops with a TypeError: data must be a sequence.'
  crash: true
  seen:
    0.16.0 to 0.17.5: [1]
    0.18.5 to 0.19.1: [1]
- cause: stage=1 dtype=bf16 accumulation_dtype=fp32 optimizer=adagrad
  effect: 'Adagrad with fp32 accumulation stops with KeyError: ''sum''.'
  crash: true
  seen:
    0.16.0 to 0.20.4: [1]
- cause: stage=3 dtype=bf16 init=zero.Init model=adapters
  effect: 'Gathering fp32 adapters with bf16 weights stops with a RuntimeError: invalid tensor type.'
  crash: true
  several_ranks: true
  seen:
    0.19.2: [3]
- cause: stage=3 dtype=fp16 init=zero.Init model=adapters
  effect: 'Gathering fp32 adapters with fp16 weights stops with a RuntimeError: invalid tensor type.'
  crash: true
  several_ranks: true
  seen:
    0.19.2: [3]
- cause: optimizer=muon given=named groups=several
  effect: Muon takes no parameter groups, and stops with an AttributeError.
  crash: true
  seen:
    0.17.6 to 0.18.8: [0, 1, 2]
    0.18.9 to 0.19.1: [0, 1, 2, 3]
- cause: stage=1 dtype=bf16 accumulation_dtype=fp32 offload=optimizer overlap_comm=on
  effect: 'Training stops with an AttributeError: ''NoneType'' object has no attribute ''view''.'
  crash: true
  seen:
    0.16.0 to 0.16.4: [1]
- cause: dtype=bf16 optimizer=muon given=named resume=midway
  effect: Muon in bf16 stops with an error when it resumes.
  crash: true
  seen:
    0.17.6: [0]
    0.18.3 to 0.19.6: [1, 2]
- cause: stage=1 dtype=fp16 accumulation_dtype=fp32 offload=optimizer overlap_comm=on
  effect: 'Training stops with an AttributeError: ''NoneType'' object has no attribute ''view''.'
  crash: true
  seen:
    0.16.0 to 0.16.4: [1]
- cause: dtype=fp16 optimizer=muon given=named resume=midway
  effect: Muon in fp16 stops with an error when it resumes.
  crash: true
  seen:
    0.18.3 to 0.19.6: [1, 2]
