# Each stage depends on its data, and then on the code that it imports. See "When a result is stale" in docs/pipeline.md.
stages:
  # DVC cannot see into a database. List here the data sets whose table is a query: see docs/databases.md.
  snapshot:
    foreach: []
    do:
      cmd: ccn stage snapshot "${item}"
      always_changed: true
      outs:
        - outputs/${item}/snapshot.parquet

  # Writes each stage's share of the options, and links to a study's files, at paths that the stages below can name.
  # An edit to the study file changes links/study, and so reruns this.
  options:
    foreach: ${datasets}
    do:
      cmd: ccn stage options "${key}"
      deps: [ccn_tasks, pyproject.toml]
      params:
        - datasets.${key}
        - train
      outs:
        - outputs/${key}/options
        - outputs/${key}/links/study:
            cache: false

  validate:
    foreach: ${datasets}
    do:
      cmd: ccn stage validate "${key}"
      deps: [
        "outputs/${key}/options/validate.json", "${item.table}",
        ccn_tasks/pipeline/stages/validate.py, ccn_tasks/pipeline/prepared.py, ccn_tasks/pipeline/plans.py,
        ccn_tasks/study.py, ccn_tasks/data, ccn_tasks/datasets, ccn_tasks/decision, ccn_tasks/outcome,
        ccn_tasks/model, expectations, ccn_tasks/arrays.py, ccn_tasks/errors.py, ccn_tasks/options.py,
        ccn_tasks/scratch.py, ccn_tasks/settings.py, ccn_tasks/storage.py,
        ccn_tasks/designs, ccn_tasks/intervals.py,
      ]
      outs:
        - outputs/${key}/validated.json

  prepare:
    foreach: ${datasets}
    do:
      cmd: ccn stage prepare "${key}"
      deps: [
        "outputs/${key}/options/prepare.json", "${item.table}", "outputs/${key}/validated.json",
        ccn_tasks/pipeline/stages/prepare.py, ccn_tasks/pipeline/prepared.py, ccn_tasks/pipeline/plans.py,
        ccn_tasks/study.py, ccn_tasks/data, ccn_tasks/datasets, ccn_tasks/decision, ccn_tasks/outcome,
        ccn_tasks/model, expectations, ccn_tasks/arrays.py, ccn_tasks/errors.py, ccn_tasks/options.py,
        ccn_tasks/scratch.py, ccn_tasks/settings.py, ccn_tasks/storage.py,
        ccn_tasks/designs, ccn_tasks/intervals.py,
      ]
      params:
        - datasets.${key}
      outs:
        - outputs/${key}/prepared

  train:
    foreach: ${datasets}
    do:
      cmd: ccn stage train "${key}"
      deps: [
        "outputs/${key}/options/train.json",
        "outputs/${key}/prepared/table.parquet", "outputs/${key}/prepared/prepared.json",
        ccn_tasks/pipeline/stages/train.py, ccn_tasks/pipeline/prepared.py, ccn_tasks/data/cells,
        ccn_tasks/data/study, ccn_tasks/datasets/benchmarks.py, ccn_tasks/datasets/ihdp.csv, ccn_tasks/model,
        ccn_tasks/outcome, ccn_tasks/processes.py, ccn_tasks/arrays.py, ccn_tasks/errors.py,
        ccn_tasks/options.py, ccn_tasks/scratch.py, ccn_tasks/settings.py, ccn_tasks/storage.py,
        ccn_tasks/designs, ccn_tasks/fitting, ccn_tasks/intervals.py,
      ]
      params:
        - train
      outs:
        - outputs/${key}/models

  evaluate:
    foreach: ${datasets}
    do:
      cmd: ccn stage evaluate "${key}"
      deps: [
        "outputs/${key}/options/evaluate.json", "outputs/${key}/prepared", "outputs/${key}/models",
        ccn_tasks/pipeline/stages/evaluate.py, ccn_tasks/pipeline/prepared.py, ccn_tasks/pipeline/evaluators.py,
        ccn_tasks/pipeline/plans.py, ccn_tasks/study.py, ccn_tasks/data, ccn_tasks/datasets, ccn_tasks/decision,
        ccn_tasks/outcome, expectations, ccn_tasks/evaluation, ccn_tasks/model,
        ccn_tasks/processes.py, ccn_tasks/arrays.py, ccn_tasks/errors.py, ccn_tasks/options.py, ccn_tasks/scratch.py,
        ccn_tasks/settings.py, ccn_tasks/storage.py,
        ccn_tasks/designs, ccn_tasks/intervals.py,
      ]
      params:
        - train.repetitions
      metrics:
        - outputs/${key}/metrics.json
      plots:
        - outputs/${key}/figures
        - outputs/${key}/repetitions.csv:
            x: repetition
            y: ll

  export:
    foreach: ${datasets}
    do:
      cmd: ccn stage export "${key}"
      deps: [
        "outputs/${key}/options/export.json", "outputs/${key}/prepared", "outputs/${key}/models",
        "outputs/${key}/metrics.json", "outputs/${key}/links/expectations",
        ccn_tasks/pipeline/stages/export.py, ccn_tasks/pipeline/prepared.py, ccn_tasks/bundle,
        ccn_tasks/data/validation, expectations, ccn_tasks/data/cells, ccn_tasks/data/study,
        ccn_tasks/datasets/benchmarks.py, ccn_tasks/datasets/ihdp.csv, ccn_tasks/model, ccn_tasks/outcome,
        ccn_tasks/__init__.py, ccn_tasks/arrays.py, ccn_tasks/errors.py, ccn_tasks/options.py,
        ccn_tasks/scratch.py, ccn_tasks/settings.py, ccn_tasks/storage.py,
        ccn_tasks/designs, ccn_tasks/intervals.py,
      ]
      outs:
        - outputs/${key}/bundle:
            persist: true # so that edits to its suite are there for the export to keep

  score:
    foreach: ${datasets}
    do:
      cmd: ccn stage score "${key}"
      deps: [
        "outputs/${key}/options/score.json", "outputs/${key}/prepared", "outputs/${key}/bundle",
        "outputs/${key}/links/cohort",
        ccn_tasks/pipeline/stages/score.py, ccn_tasks/pipeline/prepared.py, ccn_tasks/pipeline/plans.py,
        ccn_tasks/study.py, ccn_tasks/data, ccn_tasks/datasets, ccn_tasks/decision, ccn_tasks/outcome,
        ccn_tasks/model, expectations, ccn_tasks/answers.py, ccn_tasks/bundle, ccn_tasks/cohorts,
        ccn_tasks/evaluation, ccn_tasks/signatures.py, ccn_tasks/arrays.py, ccn_tasks/errors.py, ccn_tasks/options.py,
        ccn_tasks/scratch.py, ccn_tasks/settings.py, ccn_tasks/storage.py,
        ccn_tasks/designs, ccn_tasks/intervals.py,
      ]
      outs:
        - outputs/${key}/scores.csv
