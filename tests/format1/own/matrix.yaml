stages: [0, 3]
backend: eager
indexes:
  vendor: {url: "https://me:${PASSWORD}@example.invalid/links/", flat: true}
env: {HF_TOKEN: not-a-real-token-0123456789, UNSET_ME: null, PATH: "/opt/tools:${PATH}"}
workloads:
  mlp: {}
  mine: {module: models/mine.py, files: data, install: [peft==0.22.0], steps: 6, ranks: 2, timeout: 90}
  auto: {module: models/mine.py, ds_config: auto.json, tolerance: 0.1}
  fixed: {module: models/mine.py, ds_config: fixed.json, numerics: false, default: false}
accelerators:
  cpu:
    stacks:
      local:
        python: "3.11"
        setup_script: /opt/vendor/setvars.sh
        open_files: 4096
        dtype: fp32
        install:
          - {index: vendor, packages: [torch==2.8.0]}
          - then: ["./lib[dev]", "layers @ git+https://example.invalid/layers.git@main", "numpy<2; python_version<'3.13'"]
        unit: {source: lib, keywords: [adam], timeout: 60}
        ops: {only: [cpu_adam], timeout: 120}
