# zeromatrix --matrix examples/huggingface/matrix.yaml run
version: 1
stages: [2, 3]

workloads:
  llama:
    module: llama.py
    ds_config: ds_config.json
    install: [transformers==4.57.1]
    backend: eager

accelerators:
  cpu:
    stacks:
      torch2.13:
        python: ">=3.10,<3.14"
        install: [torch==2.13.0, deepspeed==0.20.3]
