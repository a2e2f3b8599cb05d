site_name: slabwise
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/_examples.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - How to:
      - viewing.md
      - serving.md
      - zoom.md
      - geometry.md
      - objects.md
      - segmentation.md
      - tracking.md
      - recording.md
      - slides.md
      - genotypes.md
      - population.md
      - training.md
      - augmenting.md
      - filters.md
      - saving.md
      - devices.md
      - long-jobs.md
      - from-dask.md
      - moving.md
  - Background:
      - how-it-works.md
      - memory.md
      - benchmarks.md
  - Reference:
      - arrays.md
      - statistics.md
      - formats.md
      - instruments.md
      - command.md
      - departures.md
      - missing.md
      - limits.md
      - reference.md
