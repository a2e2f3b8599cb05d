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
  - Gallery:
      - gallery/tracks.md
      - gallery/mosaic.md
      - gallery/unet.md
      - gallery/population.md
      - gallery/slide.md
      - gallery/remote.md
  - How to:
      - how-to/viewing.md
      - how-to/serving.md
      - how-to/saving.md
      - how-to/recording.md
      - how-to/zoom.md
      - how-to/geometry.md
      - how-to/filters.md
      - how-to/segmentation.md
      - how-to/objects.md
      - how-to/genotypes.md
      - how-to/training.md
      - how-to/augmenting.md
      - how-to/devices.md
      - how-to/long-jobs.md
      - how-to/from-dask.md
      - how-to/from-torchio.md
  - Concepts:
      - concepts/how-it-works.md
      - concepts/memory.md
      - concepts/benchmarks.md
  - Reference:
      - reference/arrays.md
      - reference/statistics.md
      - reference/formats.md
      - reference/instruments.md
      - reference/saving.md
      - reference/growing.md
      - reference/viewing.md
      - reference/serving.md
      - reference/zoom.md
      - reference/geometry.md
      - reference/filters.md
      - reference/slides.md
      - reference/segmentation.md
      - reference/objects.md
      - reference/genotypes.md
      - reference/training.md
      - reference/augmenting.md
      - reference/cache.md
      - reference/devices.md
      - reference/long-jobs.md
      - reference/command.md
      - reference/departures.md
      - reference/missing.md
      - reference/limits.md
      - reference/api.md
