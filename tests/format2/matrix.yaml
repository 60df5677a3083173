stages: [2]
steps: 4
workloads:
  loop: {script: "loop.py {ds_config} --compile", ds_config: ds.json, env: {NOTE: "${SAMPLE_NOTE}"}}
accelerators:
  cpu:
    stacks:
      torch2.13:
        python: ">=3.10,<3.14"
        install: [torch==2.13.0, deepspeed==0.20.3]
        features: {cases: [stage=2 accumulation=3, stage=0 dtype=bf16 optimizer=adamw]}
        known_failures: {cause: stage=0 dtype=bf16 optimizer=adamw, reason: a step with a zero gradient}
