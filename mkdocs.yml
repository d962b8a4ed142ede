site_name: ocnn
site_description: Octree sparse convolution for PyTorch, on Triton kernels
use_directory_urls: false

# docs/hooks.py makes index.md from the README, and each page under api/ from the module it names.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, ocnn]

nav:
  - Overview: index.md
  - installing.md
  - Library:
      - octrees.md
      - models.md
      - files.md
      - graphs.md
      - compiling.md
      - first-run.md
      - tuning.md
  - Training:
      - walkthrough.md
      - inspecting.md
      - training.md
      - own-networks.md
      - prediction.md
      - surveys.md
      - onnx.md
      - multi-gpu.md
      - recipes.md
  - Switching:
      - migrating.md
      - spconv.md
      - minkowski.md
  - Internals:
      - benchmarks.md
      - benchmarking.md
      - kernels.md
      - convolution.md
      - glossary.md
      - contributing.md
  - API reference:
      - api/ocnn.md
      - api/ocnn.octree.md
      - api/ocnn.nn.md
      - api/ocnn.modules.md
      - api/ocnn.models.md
      - api/ocnn.spconv.md
      - api/ocnn.minkowski.md
      - api/ocnn.io.md
      - api/ocnn.dataset.md
      - api/ocnn.train.md
      - api/ocnn.tuning.md
      - api/ocnn.nn.kernels.md
      - api/ocnn.nn.kernels.autotuner.md
      - api/ocnn.utils.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
