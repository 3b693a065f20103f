site_name: jax_fused
site_description: Fused attention for JAX on NVIDIA GPUs
# With plain file names, the built site also opens from a disk.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, jax_fused]

nav:
  - Home: index.md
  - Learn:
      - tutorial.md
      - getting-started.md
      - installation.md
      - choosing.md
      - migrating.md
  - Recipes:
      - recipes.md
      - decoder.md
      - flax.md
      - equinox.md
      - keras.md
  - Guides:
      - layers.md
      - rules.md
      - sparse.md
      - inference.md
      - eight-bits.md
      - long-context.md
      - transformations.md
  - Reference:
      - api.md
      - attention.md
      - numerics.md
      - performance.md
      - limits.md
      - glossary.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
      - prior-art.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark colours }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light colours }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These are the anchors that a git host makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

extra_css: [wide.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The source is only read, so the build needs neither JAX nor the kernels.
            allow_inspection: false
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            heading_level: 3
            line_length: 88
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
