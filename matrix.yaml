# yaml-language-server: $schema=matrix.schema.json
# The keys are described in docs/matrix.md; docs/accelerators.md says which stacks have run on hardware.
version: 1
stages: [2, 3]
features: true
parity: true

indexes:
  intel-xpu: https://pytorch-extension.intel.com/release-whl/stable/xpu/us/
  pytorch-xpu: https://download.pytorch.org/whl/xpu
  pytorch-xpu-nightly: https://download.pytorch.org/whl/nightly/xpu
  pytorch-cuda: https://download.pytorch.org/whl/cu130
  pytorch-cuda12: https://download.pytorch.org/whl/cu126
  pytorch-rocm: https://download.pytorch.org/whl/rocm7.1
  pytorch-rocm72: https://download.pytorch.org/whl/rocm7.2
  # For Habana's extras, such as habana-media-loader. Gaudi's torch is on no index: only the image has it.
  habana: https://vault.habana.ai/artifactory/api/pypi/gaudi-python/simple

workloads:
  mlp: {}
  transformer: {default: false}     # nox -- --workload transformer

ci:
  accelerators: [cpu]               # this project has no runner with an accelerator
  suites: [ops]                     # those that results/baseline.csv has

x-selection-by-path: &by-path
  paths:
    - accelerator/*
    - autotuning/*
    - checkpoint/test_reshape_checkpoint.py
    - launcher/test_ds_arguments.py
    - launcher/test_run.py
    - runtime/test_ds_config_model.py
    - runtime/pipe/test_pipe_schedule.py
    - runtime/zero/test_zero_config.py
    - runtime/zero/test_zero_tiled.py
    - runtime/zero/test_zeropp.py
  install: ["pytest>=7.2,<8.4", tabulate, transformers<5]

accelerators:
  cpu:
    features: {ranks: 2}
    stacks:
      torch2.13:
        default: true
        python: ">=3.10,<3.14"
        install: [torch==2.13.0, deepspeed==0.20.3]
        extra_stages: &torch-engines [ddp, fsdp2]     # nox -s cpu-ddp cpu-fsdp2
        ops: [cpu_adam]
        unit: *by-path
        known_failures: &of-deepspeed-0-20
          - &zero-step
            reason: the bf16 wrapper takes one step with a zero gradient as it starts
            cause: stage=0 dtype=bf16 optimizer=adamw
          - &unreduced
            reason: with overlap_comm, a gradient is not reduced if the last micro-step doesn't use its weight
            cause: stage=1 accumulation=3 overlap_comm=on model=unused
          - &exports
            reason: zero_to_fp32 lacks ZeRO-1's frozen weights, and can't read what its bf16 optimizer saves
            cause:
              - stage=1 model=frozen export=state_dict
              - stage=1 dtype=bf16 accumulation_dtype=fp32 export=state_dict
          - &twice
            reason: reentrant checkpointing makes a reused layer's gradient twice, which ZeRO-3 doesn't expect
            cause: stage=3 model=reused checkpointing=reentrant
          - reason: the bf16 wrapper leaves the experts out of the norm that it clips by
            cause: stage=0 dtype=bf16 clipping=on model=moe
          - reason: the experts' gradients are reduced wrongly; ZeRO-2 refuses this combination, and ZeRO-1 doesn't
            cause: stage=1 contiguous_gradients=off model=moe
          - reason: Adagrad doesn't survive a resume, as DeepSpeed makes it anew or swaps its weights
            cause:
              - stage=0 dtype=bf16 optimizer=adagrad resume=midway
              - stage=1 optimizer=adagrad scheduler=torch resume=midway
              - stage=2 optimizer=adagrad scheduler=torch resume=midway
              - stage=3 optimizer=adagrad scheduler=torch resume=midway
          - reason: the loss is not scaled, but its gradient is unscaled
            cause: stage=0 dtype=fp16
      torch2.16:
        python: ">=3.11,<3.15"
        install: [torch==2.16.0, deepspeed==0.20.4]
        extra_stages: *torch-engines
        known_failures: *of-deepspeed-0-20
      ipex2.8:
        default: true
        python: ">=3.10,<3.14"
        install: [torch==2.8.0, intel-extension-for-pytorch==2.8.0, deepspeed==0.18.6]
        unit: *by-path
        known_failures:
          - *zero-step
          - *unreduced
          - *exports
          - *twice
          - reason: a loss term that bypasses the engine's output is not divided by the accumulation (DeepSpeed's 8224)
            cause: accumulation=3 loss=bypass
          - &buffer
            reason: an fp32 buffer is rounded to bf16 (DeepSpeed's 8066)
            cause: dtype=bf16 model=buffer
          - &offload
            reason: offload drops micro-batches (DeepSpeed's 7967)
            cause: stage=2 accumulation=3 offload=optimizer
          - &recomputed
            reason: frozen weights are released before they are recomputed (DeepSpeed's 8148)
            cause: stage=3 model=frozen checkpointing=nonreentrant
          - &stale
            reason: a weight that a step doesn't use keeps its last gradient
            cause: [offload=optimizer model=unused, stage=3 model=unused]
          - &lost
            reason: one of a reused layer's two gradients is lost
            cause: stage=3 buckets=small model=reused checkpointing=reentrant
          - reason: WarmupLR gives the later parameter groups wrong rates
            cause: groups=several scheduler=warmuplr
          - &cosine
            reason: WarmupCosineLR gives the later parameter groups wrong rates
            cause: [groups=several scheduler=warmupcosinelr, scheduler=warmupcosinelr model=moe]
          - &two-ranks
            reason: on two ranks these paths give a wrong update
            cause:
              - stage=1 contiguous_gradients=off
              - stage=2 contiguous_gradients=off
              - stage=1 dtype=bf16 accumulation_dtype=fp32
          - &adagrad
            reason: DeepSpeed makes Adagrad anew, without its groups, its scheduler or its state
            cause:
              - stage=0 dtype=bf16 optimizer=adagrad
              - stage=1 optimizer=adagrad groups=several
              - stage=2 optimizer=adagrad groups=several
              - stage=3 optimizer=adagrad groups=several
              - optimizer=adagrad groups=several offload=optimizer
              - stage=1 optimizer=adagrad model=moe
              - stage=2 optimizer=adagrad model=moe
              - stage=1 optimizer=adagrad scheduler=torch
              - stage=2 optimizer=adagrad scheduler=torch
              - stage=3 optimizer=adagrad scheduler=torch
              - stage=3 optimizer=adagrad resume=midway
          - reason: Muon's update is wrong, and it takes no parameter groups
            cause: [optimizer=muon given=named, optimizer=muon given=named groups=several]
          - reason: in 16 bits, Muon's step after a resume raises for mixed dtypes
            cause: dtype=bf16 optimizer=muon given=named resume=midway
          - reason: at stage 0 in fp16, the update is 1/128 of the right one
            cause: stage=0 dtype=fp16
          - &experts
            reason: with experts, the norm for clipping is wrong or raises, and stage 0 can't resume
            cause:
              - stage=0 clipping=on model=moe
              - stage=0 model=moe resume=midway
              - stage=1 dtype=bf16 accumulation_dtype=fp32 model=moe
          - &layer-norm
            reason: with IPEX imported, a compiled layer norm with frozen weights passes no gradient on
            cause:
              - stage=0 model=frozen compile=on
              - stage=1 model=frozen compile=on
              - stage=2 model=frozen compile=on
              - stage=2 buckets=small model=frozen compile=on
              - stage=2 model=frozen loss=bypass compile=on
              - stage=1 buckets=small overlap_comm=on model=frozen compile=on
              - stage=1 overlap_comm=on contiguous_gradients=off model=frozen compile=on
      torch2.3:
        python: ">=3.10,<3.13"
        install: [torch==2.3.1, deepspeed==0.15.1, numpy<2]
        known_failures:
          - *unreduced
          - *exports
          - *twice
          - *buffer
          - *stale
          - *lost
          - *two-ranks
          - *adagrad
          - &first-step
            reason: the first step ignores the warm-up, and WarmupLR also the optimizer's rate (DeepSpeed's 7303)
            cause: [scheduler=warmuplr, scheduler=warmupdecaylr, scheduler=warmupcosinelr]
          - &view
            reason: the bf16 optimizer changes a view of a weight in place, which torch refuses
            cause: stage=0 dtype=bf16
          - &older-experts
            reason: with experts, the gradients or the norm for clipping are wrong, bf16 raises, and a resume fails
            cause:
              - stage=1 model=moe
              - stage=2 model=moe
              - clipping=on model=moe
              - dtype=bf16 model=moe
              - dtype=bf16 accumulation_dtype=fp32 model=moe
              - model=moe resume=midway
          - reason: ZeRO-3 prefetches a branch that a later step leaves out, and then refuses to go on
            cause:
              - accumulation=3 scheduler=warmupcosinelr model=unused
              - stage=3 accumulation=3 scheduler=onecycle model=unused
      # The CPU builds of the XPU stacks' IPEX, with those stacks' DeepSpeed. Those before 2.6 are yanked, for security.
      ipex2.1:
        backend: none               # its Dynamo is too old to be measured
        dtype: fp32                 # its gloo has no bf16,
        stages: [2]                 # and lacks the gather that ZeRO-3 needs
        features: {ranks: 2, builds: false, only: {stage: [0, 1, 2], compile: [], dtype: [], accumulation_dtype: []}}
        python: ">=3.9,<3.12"
        install: [torch==2.1.2, intel-extension-for-pytorch==2.1.100, deepspeed==0.14.4, numpy<2]
        known_failures:
          - *first-step
          - *older-experts
          - reason: on two ranks these stages need that gather too
            cause: [stage=1, stage=2]
      ipex2.3:
        python: ">=3.10,<3.12"
        install: [torch==2.3.1, intel-extension-for-pytorch==2.3.100, deepspeed==0.15.3, numpy<2]
        known_failures:
          - *unreduced
          - *exports
          - *twice
          - *buffer
          - *stale
          - *lost
          - *adagrad
          - *offload
          - *cosine
          - *layer-norm
          - *two-ranks
          - *view
          - *older-experts
          - &warm-up
            reason: WarmupLR ignores the optimizer's rate (DeepSpeed's 7303)
            cause: scheduler=warmuplr
          - reason: the bf16 optimizer raises under offload
            cause: stage=1 dtype=bf16 accumulation_dtype=fp32 offload=optimizer overlap_comm=on
      ipex2.5:
        features: &no-builds {ranks: 2, builds: false}      # ipex2.3 and ipex2.7 try the C++ optimizers
        python: ">=3.10,<3.13"
        install: [torch==2.5.1, intel-extension-for-pytorch==2.5.0, deepspeed==0.16.4]
        known_failures:
          - *unreduced
          - *exports
          - *twice
          - *buffer
          - *stale
          - *lost
          - *adagrad
          - *offload
          - *cosine
          - *layer-norm
          - *warm-up
          - *recomputed
          - *experts
          - *two-ranks
          - *view
          - &bf16-raises
            reason: the bf16 optimizer raises with experts, or with Adagrad
            cause: [stage=0 dtype=bf16 model=moe, stage=1 dtype=bf16 accumulation_dtype=fp32 optimizer=adagrad]
          - &two-ranks-later
            reason: on two ranks these paths give a wrong update
            cause:
              - stage=1 contiguous_gradients=off
              - stage=2 contiguous_gradients=off
              - stage=1 dtype=bf16 accumulation_dtype=fp32 offload=optimizer
      ipex2.6:
        features: *no-builds
        python: ">=3.10,<3.13"
        install: [torch==2.6.0, intel-extension-for-pytorch==2.6.0, deepspeed==0.16.4]
        known_failures:
          - *unreduced
          - *exports
          - *twice
          - *buffer
          - *stale
          - *lost
          - *adagrad
          - *offload
          - *cosine
          - *layer-norm
          - *warm-up
          - *recomputed
          - *experts
          - *bf16-raises
          - *two-ranks-later
      ipex2.7:
        python: ">=3.10,<3.13"
        install: [torch==2.7.0, intel-extension-for-pytorch==2.7.0, deepspeed==0.16.8]
        known_failures:
          - *unreduced
          - *exports
          - *twice
          - *buffer
          - *stale
          - *lost
          - *adagrad
          - *offload
          - *cosine
          - *layer-norm
          - *warm-up
          - *recomputed
          - *experts
          - *bf16-raises
          - *two-ranks-later
          - reason: the bf16 optimizer gives a reused layer a wrong gradient under reentrant checkpointing
            cause: stage=0 dtype=bf16 model=reused checkpointing=reentrant

  xpu:
    ranks: 2
    backend: inductor
    python: ">=3.10,<3.13"
    env: {FI_HMEM: system}
    open_files: 1048575
    unit: *by-path
    stacks:
      ipex2.1:
        stages: []                  # too old for engine.compile(); it is here for its unit suite
        python: ">=3.9,<3.12"
        image: intel/intel-extension-for-pytorch:2.1.20-xpu
        inherit: [torch==2.1.*, intel-extension-for-pytorch==2.1.20+xpu]
        install: [deepspeed==0.14.4, numpy<2]
        unit:
          <<: *by-path
          install: ["pytest>=7.2,<8.4", tabulate, transformers<4.46]
          env:
            ONEAPI_ROOT: /opt/intel/oneapi/redist
            FI_PROVIDER_PATH: /opt/intel/oneapi/redist/opt/mpi/libfabric/lib/prov
            LD_LIBRARY_PATH: /opt/intel/oneapi/redist/lib:/opt/intel/oneapi/redist/opt/mpi/libfabric/lib:${LD_LIBRARY_PATH}
      ipex2.3:
        python: "3.10"              # the Triton wheel is built for no other
        image: intel/oneapi-basekit:2024.2.1-0-devel-ubuntu22.04
        setup_script: /opt/intel/oneapi/setvars.sh
        install:
          - index: intel-xpu
            packages:
              - torch==2.3.1+cxx11.abi
              - intel-extension-for-pytorch==2.3.110+xpu
              - oneccl_bind_pt==2.3.100+xpu
          - https://github.com/intel/intel-xpu-backend-for-triton/releases/download/v3.0.0b2/triton_xpu-3.0.0b2-cp310-cp310-linux_x86_64.whl
          - deepspeed==0.15.3
          - numpy<2
      ipex2.5:
        image: intel/oneapi-basekit:2025.0.1-0-devel-ubuntu24.04
        setup_script: /opt/intel/oneapi/setvars.sh
        install:
          - index: intel-xpu
            packages:
              - torch==2.5.1+cxx11.abi
              - intel-extension-for-pytorch==2.5.10+xpu
              - oneccl_bind_pt==2.5.0+xpu
          - index: pytorch-xpu-nightly
            packages: [pytorch-triton-xpu==3.1.0+91b14bf559]
          - deepspeed==0.16.4
      ipex2.6:
        image: intel/oneapi-basekit:2025.0.1-0-devel-ubuntu24.04
        install:
          - index: pytorch-xpu
            packages: [torch==2.6.0+xpu, pytorch-triton-xpu==3.2.0]
          - then:                   # torch and IPEX pin different SYCL runtimes, so they can't be resolved together
              - index: intel-xpu
                packages: [intel-extension-for-pytorch==2.6.10+xpu, oneccl_bind_pt==2.6.0+xpu]
              - deepspeed==0.16.4
      ipex2.7:
        image: intel/oneapi-basekit:2025.0.2-0-devel-ubuntu22.04
        unit: &by-path-over-tcp
          <<: *by-path
          env: {FI_PROVIDER: tcp, I_MPI_SHM: "off"}
        install:
          - index: pytorch-xpu
            packages: [torch==2.7.0+xpu, pytorch-triton-xpu==3.3.0]
          - then:
              - index: intel-xpu
                packages: [intel-extension-for-pytorch==2.7.10+xpu, oneccl_bind_pt==2.7.0+xpu]
              - deepspeed==0.16.8
      ipex2.8:
        unit: *by-path-over-tcp
        install:
          - index: pytorch-xpu
            packages: [torch==2.8.0+xpu, pytorch-triton-xpu==3.4.0]
          - then:
              - index: intel-xpu
                packages: [intel-extension-for-pytorch==2.8.10+xpu, oneccl_bind_pt==2.8.0+xpu]
              - deepspeed==0.16.9
      torch2.10:                    # native XPU support, which replaces IPEX
        extra_stages: *torch-engines
        python: ">=3.10,<3.15"
        image: intel/oneapi-basekit:2025.3.2-0-devel-ubuntu22.04
        unit: *by-path-over-tcp
        install:
          - index: pytorch-xpu
            packages: [torch==2.10.0+xpu, triton-xpu==3.6.0]
          - deepspeed==0.20.3
      torch2.13-xpu:
        extra_stages: *torch-engines
        python: ">=3.10,<3.14"
        image: intel/deep-learning-essentials:2026.0.0-devel-ubuntu24.04
        unit: *by-path-over-tcp
        install:
          - index: pytorch-xpu
            packages: [torch==2.13.0+xpu, triton-xpu==3.7.2]
          - deepspeed==0.20.3
      torch2.14-xpu:
        extra_stages: *torch-engines
        python: ">=3.10,<3.14"
        unit: *by-path-over-tcp
        install:
          - index: pytorch-xpu
            packages: [torch==2.14.1+xpu, triton-xpu==3.8.0]
          - deepspeed==0.20.4

  hpu:
    ranks: 2
    backend: hpu_backend
    env: {PT_HPU_LAZY_MODE: 0, TORCHINDUCTOR_COMPILE_THREADS: 1, TORCH_CUDA_ARCH_LIST: null}
    unit:
      install: &gaudi-test-tools
        - "pytest>=7.2,<8.4"
        - tabulate
        - wandb                                 # these three for test_monitor.py
        - comet_ml
        - tensorboard
        - {packages: [mup], no_deps: true}      # its torchvision would ask for another torch
      keywords:
        - test_accelerator.py
        - test_autotuning.py
        - test_compression.py
        - test_dist.py
        - test_elastic.py
        - test_ds_arguments.py
        - test_run.py
        - test_multinode_runner.py
        - test_moe_tp.py
        - test_monitor.py
        - test_reshape_checkpoint.py
        - test_shared_weights.py
        - test_sparse.py
        - test_tag_validation.py
        - test_pipe_module.py
        - test_get_optim_files.py
        - test_groups.py
        - test_partition_balanced.py
        - test_coalesced_collectives.py
        - test_activation_checkpointing_non_reentrant.py
        - test_activation_checkpointing.py
        - test_data.py
        - test_ds_config_model.py
        - test_mup_optimizers.py
        - test_runtime_utils.py
        - test_pipe_schedule.py
        - test_topology.py
        - test_csr.py
        - test_partition.py
        - test_ignore_unused_parameters.py
        - test_zero_config.py
        - test_zero_context_ancestry.py
        - test_zero_dynamic_class.py
        - test_zero_nesting_init.py
        - test_zeropp.py
        - test_zero_optimizer.py and (TestSaveTensorClone or TestZeRONonDistributed)
        - test_latest_checkpoint.py and test_missing_latest
        - test_flops_profiler.py and test_flops_profiler_in_inference
        - test_adamw.py and TestAdamConfigs
        - test_ds_config_dict.py and (TestBasicConfig or TestBatchConfig)
        - test_pld.py and test_pld_schedule
        - test_ds_initialize.py and (TestClientOptimizer or TestClientLrScheduler)
        - test_fp16.py and (TestZeroEmptyGrad or TestZeroAllowUntestedOptimizer)
        - test_bf16.py and TestZeroDtypeCocktail
        - test_zero_context.py and not TestSerialContext
        - test_zero.py and TestZero3ParamPartitioningLargeParam
    stacks:
      gaudi1.18:
        <<: &image-1-18
          image: vault.habana.ai/gaudi-docker/1.18.0/ubuntu22.04/habanalabs/pytorch-installer-2.4.0:latest
          inherit: [torch==2.4.*, habana-torch-plugin]
        install:
          - deepspeed==0.20.3
          - &transformers transformers @ git+https://github.com/huggingface/transformers.git@6c3f168b3
        unit: &without-removed-features         # 0.20.3 has no compression, elasticity, layer drop or sparse gradients
          install: *gaudi-test-tools
          keywords: [
            test_accelerator.py, test_autotuning.py, test_dist.py, test_ds_arguments.py, test_run.py,
            test_multinode_runner.py, test_moe_tp.py, test_monitor.py, test_reshape_checkpoint.py,
            test_shared_weights.py, test_tag_validation.py, test_pipe_module.py, test_get_optim_files.py,
            test_groups.py, test_partition_balanced.py, test_coalesced_collectives.py,
            test_activation_checkpointing_non_reentrant.py, test_activation_checkpointing.py, test_data.py,
            test_ds_config_model.py, test_mup_optimizers.py, test_runtime_utils.py, test_pipe_schedule.py,
            test_topology.py, test_partition.py, test_ignore_unused_parameters.py, test_zero_config.py,
            test_zero_context_ancestry.py, test_zero_dynamic_class.py, test_zero_nesting_init.py, test_zeropp.py,
            test_zero_optimizer.py and (TestSaveTensorClone or TestZeRONonDistributed),
            test_latest_checkpoint.py and test_missing_latest,
            test_flops_profiler.py and test_flops_profiler_in_inference, test_adamw.py and TestAdamConfigs,
            test_ds_config_dict.py and (TestBasicConfig or TestBatchConfig),
            test_ds_initialize.py and (TestClientOptimizer or TestClientLrScheduler),
            test_fp16.py and (TestZeroEmptyGrad or TestZeroAllowUntestedOptimizer),
            test_bf16.py and TestZeroDtypeCocktail, test_zero_context.py and not TestSerialContext,
            test_zero.py and TestZero3ParamPartitioningLargeParam,
          ]
      gaudi1.18-fork:
        <<: *image-1-18
        install:
          - deepspeed @ git+https://github.com/HabanaAI/DeepSpeed.git@1.18.0
          - *transformers
      gaudi1.21:                    # the release of DeepSpeed's own Gaudi jobs
        <<: &image-1-21
          image: vault.habana.ai/gaudi-docker/1.21.0/ubuntu22.04/habanalabs/pytorch-installer-2.6.0:latest
          inherit: [torch==2.6.*, habana-torch-plugin]
        install: [deepspeed==0.20.3, *transformers]
        unit: *without-removed-features
      gaudi1.21-fork:
        <<: *image-1-21
        install:
          - deepspeed @ git+https://github.com/HabanaAI/DeepSpeed.git@1.21.0
          - *transformers
      gaudi1.22:
        <<: &image-1-22
          image: vault.habana.ai/gaudi-docker/1.22.0/ubuntu22.04/habanalabs/pytorch-installer-2.7.1:latest
          inherit: [torch==2.7.*, habana-torch-plugin]
        install: [deepspeed==0.20.3, *transformers]
        unit: *without-removed-features
      gaudi1.22-fork:
        <<: *image-1-22
        install:
          - deepspeed @ git+https://github.com/HabanaAI/DeepSpeed.git@1.22.0
          - *transformers
      gaudi1.24:
        image: vault.habana.ai/gaudi-docker/1.24.1/ubuntu22.04/habanalabs/pytorch-installer-2.11.0:latest
        inherit: [torch==2.11.*, habana-torch-plugin]
        install: [deepspeed==0.20.3, *transformers]
        unit: *without-removed-features

  cuda:
    backend: inductor
    unit: *by-path
    stacks:
      torch2.13-pypi:               # the default index's torch, which is a CUDA 13 build
        python: ">=3.10,<3.14"
        install: [torch==2.13.0, deepspeed==0.20.3]
      torch2.13-cu130:
        python: ">=3.10,<3.14"
        install:
          - index: pytorch-cuda
            packages: [torch==2.13.0+cu130]
          - deepspeed==0.20.3
      torch2.13-cu126:              # for a driver before 580, which CUDA 13 needs
        python: ">=3.10,<3.14"
        install:
          - index: pytorch-cuda12
            packages: [torch==2.13.0+cu126]
          - deepspeed==0.20.3
      torch2.16-pypi:               # a CUDA 13.2 build
        python: ">=3.11,<3.15"
        install: [torch==2.16.0, deepspeed==0.20.4]
        extra_stages: *torch-engines

  rocm:
    backend: inductor
    unit: *by-path
    stacks:
      torch2.10-rocm7.1:
        python: ">=3.10,<3.14"
        install:
          - index: pytorch-rocm
            packages: [torch==2.10.0+rocm7.1, triton-rocm==3.6.0]
          - deepspeed==0.20.3
      torch2.14-rocm7.2:
        python: ">=3.10,<3.14"
        extra_stages: *torch-engines
        install:
          - index: pytorch-rocm72
            packages: [torch==2.14.1+rocm7.2, triton-rocm==3.8.0]
          - deepspeed==0.20.4
