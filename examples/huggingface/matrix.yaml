# zeromatrix --matrix examples/huggingface/matrix.yaml run
version: 1
stages: [2, 3]

workloads:
  llama:
    script: >
      finetune.py --deepspeed {ds_config} --output_dir {output}
      --bf16 --learning_rate 1e-3 --warmup_steps 2 --gradient_accumulation_steps 4
    ds_config: ds_config.json

accelerators:
  cpu:
    stacks:
      torch2.13:
        python: ">=3.10,<3.14"
        install: [torch==2.13.0, deepspeed==0.20.3, transformers==5.27.1, accelerate==1.16.0]
