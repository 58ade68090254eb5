site_name: kernelcat
site_description: Attention kernels for LLM inference that are fast and never silently wrong
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host
  navigation_depth: 3

validation:
  anchors: warn
  absolute_links: warn
  unrecognized_links: warn

# A page that is missing here is added at the end.
nav:
  - Home: index.md
  - Serve a model:
      - vllm.md
      - sglang.md
      - transformers.md
      - flash-attn.md
  - Call a kernel:
      - kernels.md
      - paged.md
      - paged-cache.md
      - sparse.md
      - attention.md
      - recurrent.md
      - rope.md
      - helpers.md
      - layers.md
      - multi-gpu.md
      - torch-compile.md
      - migrating.md
  - Run in production:
      - production.md
      - performance.md
      - benchmarks.md
  - Look something up:
      - cli.md
      - models.md
      - ops.md
      - support.md
      - evidence.md
      - cuda.md
      - patches.md
      - changelog.md
  - Contribute:
      - plugins.md
      - contributing.md
      - internals.md
