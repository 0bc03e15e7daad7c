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
  - Notebooks:
      - notebooks/tour.ipynb
      - notebooks/mixture_of_experts.ipynb
      - notebooks/adaptive_compute.ipynb
      - notebooks/surgery.ipynb
  - Routing:
      - docs/switch.md
      - docs/choosing.md
      - docs/routers.md
      - docs/experts.md
      - docs/records.md
      - docs/control.md
      - docs/early_exit.md
  - Graphs:
      - docs/flows.md
      - docs/editing.md
      - docs/inspection.md
      - docs/from_module.md
      - docs/patterns.md
  - Training and deploying:
      - docs/lightning.md
      - docs/distributed.md
      - docs/expert_parallel.md
      - docs/transformers.md
      - docs/peft.md
      - docs/compile.md
      - docs/export.md
      - docs/cuda.md
  - In practice:
      - docs/recipes.md
      - docs/examples.md
      - docs/comparison.md
      - docs/performance.md
  - Reference:
      - docs/api.md
      - CHANGELOG.md
      - docs/architecture.md
