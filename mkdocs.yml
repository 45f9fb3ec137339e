site_name: ocd
site_description: Object-centric diffusion in JAX
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: "*.py"
not_in_nav: repository/
hooks: [scripts/repository_links.py]

theme:
  name: readthedocs

markdown_extensions:
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - installation.md
  - quickstart.md
  - Guides:
      - usage.md
      - masks.md
      - objects.md
      - video.md
      - editing.md
      - training.md
      - data.md
      - images.md
      - evaluation.md
      - comparing.md
      - extending.md
      - pods.md
      - launch.md
      - pytorch.md
      - performance.md
  - The papers:
      - method.md
      - coda.md
      - codit.md
      - dinosaur.md
      - tables.md
  - Reference:
      - reference/cli.md
      - reference/config.md
      - reference/api.md
  - results.md
  - validation.md
  - development.md
