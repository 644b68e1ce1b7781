site_name: keras_extgrad
site_description: Read, change or supply the gradient at any layer of a Keras model
use_directory_urls: false

theme:
  name: material
  font: false
  palette:
    primary: white
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]

nav:
  - Start:
      - index.md
      - notebooks/tutorial.ipynb
      - how-do-i.md
  - Guides:
      - Read gradients: [diagnose.md, explain.md, per-example.md, influence.md]
      - Change them: [hooks.md, own-loop.md, pretrained.md, toolbox.md, losses.md, privacy.md]
      - Supply them: [outside.md, derivatives.md, second-order.md]
      - Spread the work: [whole-batch.md, stages.md, distribution.md, sharding.md, split-learning.md, split-deployment.md]
      - Keep the result: [saving.md]
  - Notebooks:
      - notebooks/vanishing_gradients.ipynb
      - notebooks/explaining_a_classifier.ipynb
      - notebooks/one_example_at_a_time.ipynb
      - notebooks/domain_adversarial.ipynb
      - notebooks/synthetic_gradients.ipynb
      - notebooks/pretrained_transformer.ipynb
      - notebooks/gradients_from_outside.ipynb
      - notebooks/hand_written_derivatives.ipynb
      - notebooks/physics_and_time.ipynb
      - notebooks/stagewise_backprop.ipynb
      - notebooks/split_learning.ipynb
  - Reference: [api.md, idioms.md, backends.md, split-protocol.md]
  - Background: [architecture.md, benchmarks.md]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - .ci/notebook_pages.py

extra_css: [style.css]
plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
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
