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
  - Serving:
      - vllm.md
      - sglang.md
      - serving.md
      - flash-attn.md
  - Using it:
      - architecture.md
      - cli.md
      - layers.md
      - transformers.md
      - multi-gpu.md
      - production.md
      - torch-compile.md
      - evidence.md
      - performance.md
      - cuda.md
      - plugins.md
      - sglang-routing.md
      - testing.md
      - migrating.md
  - Ops:
      - paged.md
      - paged-cache.md
      - attention.md
      - attention-variants.md
      - sparse.md
      - linear.md
      - merge.md
      - parallel.md
      - rope.md
      - cache.md
      - metadata.md
      - padding.md
  - Reference:
      - ops.md
      - support.md
      - patches.md
