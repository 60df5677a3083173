stages: [2]
steps: 4
python: ">=3.10,<3.14"
workloads:
  train:
    script: train.py {ds_config} --save {output}
    restart: --resume {output}
    ds_config: ds.json
    writes: [kept]
x-pins: &pins [torch==2.13.0, deepspeed==0.20.3]
accelerators:
  cpu:
    stacks:
      plain: {install: *pins, env: {CHANGE: none}, parity: [stage, restart]}
      same: {install: *pins, env: {CHANGE: nothing}}
      rate: {install: *pins, env: {CHANGE: rate}}
      labels: {install: *pins, env: {CHANGE: labels}}
      layer: {install: *pins, env: {CHANGE: layer}}
      forgetful: {install: *pins, env: {CHANGE: forgetful}, parity: [restart]}
      crash: {install: *pins, env: {CHANGE: crash}}
