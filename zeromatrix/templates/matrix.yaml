# yaml-language-server: $schema=matrix.schema.json
version: 1
stages: [2, 3]                # ZeRO stages, 0 to 3; each stack gets a session for each
gates: {breaks: user}         # only graph breaks in your own code make a no-go

workloads:
  mlp: {}                     # built in: mlp, transformer
  # sft:
  #   script: train.py --deepspeed {ds_config} --output_dir {output}
  #   ds_config: ds.json      # the cell sets the stage
  # mine:
  #   module: mine.py         # defines model() and batch()
  #   ds_config: ds.json      # optional; the cell sets the stage
  #   backend: eager          # quick: finds the graph breaks without generating code

# indexes:                    # ${VAR} is expanded, and passwords are masked
#   pytorch-cuda: https://download.pytorch.org/whl/cu130

accelerators:
  cpu:
    stacks:
      torch2.13:
        default: true         # a bare `nox` runs it
        python: ">=3.10,<3.14"
        install: [torch==2.13.0, deepspeed==0.20.3]
  # cuda:                     # likewise xpu, hpu and rocm
  #   ranks: 2                # a device for each
  #   stacks:
  #     torch2.13:
  #       install:
  #         - index: pytorch-cuda
  #           packages: [torch==2.13.0+cu130]
  #         - deepspeed==0.20.3
