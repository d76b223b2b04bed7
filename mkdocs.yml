site_name: laplace_hetero
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - plugin.md
  - trained.md
  - models.md
  - tables.md
  - calibration.md
  - decisions.md
  - serving.md
  - limits.md
  - mathematics.md
  - benchmarks.md
  - api.md
  - migrating.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
