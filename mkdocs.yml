site_name: flowroute
site_description: Dynamic routing for PyTorch
site_dir: build/site
use_directory_urls: false # so that it can be read from the disk
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/_site/files.py, docs/_site/links.py]
extra_css: [docs/_site/style.css]
not_in_nav: examples/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      no_prompt: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/_site/docstrings.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: README.md
  - Guide:
      - docs/guide/routing.md
      - docs/guide/tasks.md
      - docs/guide/mixtures.md
      - docs/guide/adaptive.md
      - docs/guide/graphs.md
      - docs/guide/surgery.md
      - docs/guide/transformers.md
      - docs/guide/lightning.md
      - docs/guide/distributed.md
      - docs/guide/deploying.md
      - docs/guide/recipes.md
      - docs/guide/examples.md
  - Notebooks:
      - notebooks/tour.ipynb
      - notebooks/mixture_of_experts.ipynb
      - notebooks/adaptive_compute.ipynb
      - notebooks/surgery.ipynb
  - Reference:
      - docs/reference/switch.md
      - docs/reference/routers.md
      - docs/reference/experts.md
      - docs/reference/records.md
      - docs/reference/control.md
      - docs/reference/early_exit.md
      - docs/reference/flows.md
      - docs/reference/inspection.md
      - docs/reference/from_module.md
      - docs/reference/rewrites.md
      - docs/reference/patterns.md
      - docs/reference/transformers.md
      - docs/reference/quantization.md
      - docs/reference/peft.md
      - docs/reference/metrics.md
      - docs/reference/distributed.md
      - docs/reference/compile.md
      - docs/reference/cuda.md
      - docs/reference/api.md
  - Project:
      - docs/performance.md
      - CHANGELOG.md
      - docs/architecture.md
