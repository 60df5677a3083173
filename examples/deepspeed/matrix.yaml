# For the top of DeepSpeed's own repository. It replaces the xpu-compile, xpu-max1100 and hpu-gaudi2 workflows,
# and the ROCm check that is done by hand after a change to hipify. No job of it has run on hardware.
version: 1
stages: []

indexes:
  intel-xpu: https://pytorch-extension.intel.com/release-whl/stable/xpu/us/
  pytorch-xpu: https://download.pytorch.org/whl/xpu
  pytorch-rocm: https://download.pytorch.org/whl/rocm7.1

ci:
  install: ./tools/zeromatrix       # where your copy of zeromatrix is; leave it out to use where it was installed from
  swap: [".[dev,autotuning]"]       # in CI, the checkout under test replaces each stack's DeepSpeed

accelerators:
  xpu:
    ranks: 2
    ci:
      runs_on: [self-hosted, intel, xpu]
      options: >-
        --privileged --device /dev/dri:/dev/dri -v /dev/dri/by-path:/dev/dri/by-path --ipc=host --cap-add=ALL
      setup:
        - apt-get update
        - apt-get install -y clinfo git libaio-dev python3-dev python3-venv
      paths:
        - &engine deepspeed/runtime/engine.py
        - &bf16 deepspeed/runtime/bf16_optimizer.py
        - &utils deepspeed/runtime/utils.py
        - &pipe deepspeed/runtime/pipe/engine.py
        - &stage2 deepspeed/runtime/zero/stage_1_and_2.py
        - &stage3 deepspeed/runtime/zero/stage3.py
        - &partition deepspeed/runtime/zero/partition_parameters.py
        - &coordinator deepspeed/runtime/zero/partitioned_param_coordinator.py
        - &offload deepspeed/runtime/zero/parameter_offload.py
        - accelerator/xpu_accelerator.py
        - accelerator/abstract_accelerator.py
        - accelerator/cpu_accelerator.py
        - accelerator/real_accelerator.py
    stacks:
      torch2.13:                    # xpu-compile and xpu-max1100, for master: it has had no IPEX since 0.18.7
        stages: [2, 3]
        image: intel/deep-learning-essentials:2026.0.0-devel-ubuntu24.04
        env: {FI_HMEM: system}
        open_files: 1048575
        install:
          - index: pytorch-xpu      # torchvision too, or the `dev` extra would bring a CUDA build
            packages: [torch==2.13.0+xpu, torchvision==0.28.0+xpu, triton-xpu==3.7.2]
          - deepspeed==0.20.3
        unit:
          install: ["pytest>=7.2,<8.4", tabulate]
          env: {FI_PROVIDER: tcp, I_MPI_SHM: "off"}
          paths: &selection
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
      ipex2.3:                      # xpu-compile with IPEX
        ci: {swap: []}              # take this out on a branch of DeepSpeed that still runs on this torch
        stages: [2, 3]
        python: "3.10"
        image: intel/oneapi-basekit:2024.2.1-0-devel-ubuntu22.04
        setup_script: /opt/intel/oneapi/setvars.sh
        env: {FI_HMEM: system}
        open_files: 1048575
        install:
          - index: intel-xpu
            packages:
              - torch==2.3.1+cxx11.abi
              - torchvision==0.18.1+cxx11.abi
              - intel-extension-for-pytorch==2.3.110+xpu
              - oneccl_bind_pt==2.3.100+xpu
          - https://github.com/intel/intel-xpu-backend-for-triton/releases/download/v3.0.0b2/triton_xpu-3.0.0b2-cp310-cp310-linux_x86_64.whl
          - deepspeed==0.15.3
          - numpy<2
      ipex2.1:                      # xpu-max1100 with IPEX
        ci: {swap: []}
        image: intel/intel-extension-for-pytorch:2.1.20-xpu
        inherit: [torch==2.1.*, intel-extension-for-pytorch==2.1.20+xpu]
        install: [deepspeed==0.14.4, numpy<2]
        unit:
          install: ["pytest>=7.2,<8.4", tabulate, transformers<4.46]
          env:
            ONEAPI_ROOT: /opt/intel/oneapi/redist
            FI_PROVIDER_PATH: /opt/intel/oneapi/redist/opt/mpi/libfabric/lib/prov
            LD_LIBRARY_PATH: /opt/intel/oneapi/redist/lib:/opt/intel/oneapi/redist/opt/mpi/libfabric/lib:${LD_LIBRARY_PATH}
          paths: *selection

  hpu:                              # hpu-gaudi2
    ranks: 2
    env: {PT_HPU_LAZY_MODE: 0, TORCHINDUCTOR_COMPILE_THREADS: 1, TORCH_CUDA_ARCH_LIST: null}
    ci:
      runs_on: [self-hosted, intel, gaudi2]
      options: >-
        --runtime=habana -e HABANA_VISIBLE_DEVICES=all -e OMPI_MCA_btl_vader_single_copy_mechanism=none
        --cap-add=sys_nice
      setup:
        - apt-get update
        - apt-get install -y python3-venv
      paths:
        - *engine
        - *bf16
        - *utils
        - *pipe
        - *stage2
        - *stage3
        - *partition
        - *coordinator
        - *offload
        - accelerator/hpu_accelerator.py
        - op_builder/hpu/**
        - deepspeed/inference/engine.py
        - deepspeed/module_inject/auto_tp.py
        - deepspeed/module_inject/replace_module.py
        - deepspeed/module_inject/load_checkpoint.py
        - deepspeed/module_inject/inject.py
        - deepspeed/ops/transformer/**
        - deepspeed/ops/adam/**
    unit:
      install: ["pytest>=7.2,<8.4", tabulate, wandb, comet_ml, tensorboard, {packages: [mup], no_deps: true}]
      keywords:                     # less the tests of compression, elasticity, layer drop and sparse gradients, now gone
        - test_accelerator.py
        - test_autotuning.py
        - test_dist.py
        - test_ds_arguments.py
        - test_run.py
        - test_multinode_runner.py
        - test_moe_tp.py
        - test_monitor.py
        - test_reshape_checkpoint.py
        - test_shared_weights.py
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
        - test_ds_initialize.py and (TestClientOptimizer or TestClientLrScheduler)
        - test_fp16.py and (TestZeroEmptyGrad or TestZeroAllowUntestedOptimizer)
        - test_bf16.py and TestZeroDtypeCocktail
        - test_zero_context.py and not TestSerialContext
        - test_zero.py and TestZero3ParamPartitioningLargeParam
    stacks:
      gaudi1.18:
        image: vault.habana.ai/gaudi-docker/1.18.0/ubuntu22.04/habanalabs/pytorch-installer-2.4.0:latest
        inherit: [torch==2.4.*, habana-torch-plugin]
        install:
          - deepspeed==0.20.3
          - transformers>=4.51.3,<5 # what the `dev` extra asks for

  rocm:                             # hipify, every JIT op, and all of tests/unit
    ranks: 2
    ci:
      runs_on: [self-hosted, amd, rocm]
      paths: [csrc/**, op_builder/**, setup.py]
      timeout_minutes: 300
    ops: all
    unit:
      install: ["pytest>=7.2,<8.4", tabulate, transformers<5]
    # known_failures:               # list yours, and only a further one turns the job red
    #   - {test: "ops/*::test_name*", error: "text of the error", reason: "link to the bug"}
    stacks:
      torch2.10:
        install:
          - index: pytorch-rocm
            packages: [torch==2.10.0+rocm7.1, torchvision==0.25.0+rocm7.1, triton-rocm==3.6.0]
          - deepspeed==0.20.3
