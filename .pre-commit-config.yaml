# The quick checks of `make lint`. They use the tools that it installs, so the two cannot disagree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache --no-logo
        language: system
        types: [python]
        pass_filenames: false
