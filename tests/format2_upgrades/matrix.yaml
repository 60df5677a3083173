stages: [2]
steps: 4
python: ">=3.10,<3.14"
workloads:
  loop:
    script: loop.py {ds_config} --plant "import changes; changes.plant(engine)" --each-step "changes.each_step(engine)"
    ds_config: ds.json
x-pins: &pins [torch==2.13.0, deepspeed==0.20.3]
accelerators:
  cpu:
    stacks:
      plain: {install: *pins, env: {CHANGE: none}}
      same: {install: *pins, env: {CHANGE: nothing}}
      rate: {install: *pins, env: {CHANGE: rate}}
      weights: {install: *pins, env: {CHANGE: weights}}
      halved: {install: *pins, env: {CHANGE: halved}}
      early: {install: *pins, env: {CHANGE: early}}
      crash: {install: *pins, env: {CHANGE: crash}}
