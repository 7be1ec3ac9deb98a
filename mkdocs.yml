site_name: millpond
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
hooks: [release/site_links.py]
markdown_extensions:
  - pymdownx.snippets:
      check_paths: true
validation:
  anchors: warn
nav:
  - index.md
  - installing.md
  - tutorial.md
  - Guides:
      - guides/out-of-memory.md
      - guides/too-large.md
      - guides/mixing-libraries.md
      - guides/serving.md
      - guides/sleeping.md
      - guides/sharing-a-card.md
      - guides/clusters.md
      - c-api.md
  - comparison.md
  - Topics:
      - promises.md
      - starting.md
      - pool.md
      - pytorch.md
      - libraries.md
      - native.md
      - transports.md
      - streams.md
      - exchange.md
      - pausing.md
      - spilling.md
      - pinned.md
      - sharing.md
      - neighbours.md
      - inspecting.md
      - metrics.md
      - machines.md
  - Reference:
      - settings.md
      - python-reference.md
      - c-reference.md
      - traces.md
      - glossary.md
      - benchmarks.md
      - design.md
