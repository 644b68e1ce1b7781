site_name: keras_extgrad
site_description: Read, change or supply the gradient at any layer of a Keras model
theme: readthedocs

nav:
  - index.md
  - Guides:
      - hooks.md
      - diagnose.md
      - explain.md
      - own-loop.md
      - outside.md
      - second-order.md
      - toolbox.md
      - losses.md
      - per-example.md
      - privacy.md
      - stages.md
      - distribution.md
      - derivatives.md
      - split-learning.md
      - split-deployment.md
      - saving.md
  - Reference:
      - api.md
      - idioms.md
      - backends.md
      - split-protocol.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
