# The same tools as `nox -s lint`, at the versions in pyproject.toml.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: python
        additional_dependencies: ["ruff==0.17.*"]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: python
        additional_dependencies: ["ruff==0.17.*"]
        types: [python]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        additional_dependencies: ["clang-format==23.1.*"]
        files: \.(h|cc|cu|cuh)$
