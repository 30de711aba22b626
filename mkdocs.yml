site_name: Repertory
site_description: Distributed actor-learner reinforcement learning on JAX
strict: true
use_directory_urls: false  # So that site/index.html also opens without a server.

theme:
  name: material
  font: false  # Nothing is fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - index.md
  - Start here:
      - tutorial.md
      - coming-from.md
      - glossary.md
  - Using agents:
      - running.md
      - experiments.md
      - agents.md
      - environments.md
      - compiled.md
      - robots.md
      - pixels.md
      - data.md
      - goals.md
      - games.md
      - policies.md
      - deployment.md
      - reliability.md
  - Writing agents:
      - writing-agents.md
  - Reference:
      - settings.md
      - agent-settings.md
      - reference/repertory.md
      - reference/kit.md
      - reference/agents.md
      - formats.md
      - benchmarks.md
      - repository/CHANGELOG.md
  - Working on Repertory:
      - architecture.md
      - repository/CONTRIBUTING.md
      - repository/BUILD_NOTES.md

not_in_nav: /repository/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - scripts/docs_links.py

watch: [repertory, examples]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_if_no_docstring: true
            show_signature_annotations: true
            show_source: false
