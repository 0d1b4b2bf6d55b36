stages:
  # Writes down the code, libraries, options and files that each stage below rests on. A stage reruns when its own
  # file changes. See "When a result is stale" in docs/pipeline.md.
  basis:
    foreach: ${datasets}
    do:
      cmd: python -P -m ccn_tasks.pipeline.versioning "${key}"
      always_changed: true
      deps:
        - ${item.table}
      outs:
        - outputs/${key}/basis

  validate:
    foreach: ${datasets}
    do:
      cmd: ccn stage validate "${key}"
      deps:
        - outputs/${key}/basis/validate.json
        - ${item.table}
      outs:
        - outputs/${key}/validated.json

  prepare:
    foreach: ${datasets}
    do:
      cmd: ccn stage prepare "${key}"
      deps:
        - outputs/${key}/basis/prepare.json
        - ${item.table}
        - outputs/${key}/validated.json
      params:
        - datasets.${key}
      outs:
        - outputs/${key}/prepared

  train:
    foreach: ${datasets}
    do:
      cmd: ccn stage train "${key}"
      deps:
        - outputs/${key}/basis/train.json
        - outputs/${key}/prepared
      params:
        - train
      outs:
        - outputs/${key}/models

  evaluate:
    foreach: ${datasets}
    do:
      cmd: ccn stage evaluate "${key}"
      deps:
        - outputs/${key}/basis/evaluate.json
        - outputs/${key}/prepared
        - outputs/${key}/models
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
      deps:
        - outputs/${key}/basis/export.json
        - outputs/${key}/prepared
        - outputs/${key}/models
        - outputs/${key}/metrics.json
      outs:
        - outputs/${key}/bundle:
            persist: true # so that edits to its suite are there for the export to keep

  score:
    foreach: ${datasets}
    do:
      cmd: ccn stage score "${key}"
      deps:
        - outputs/${key}/basis/score.json
        - outputs/${key}/prepared
        - outputs/${key}/bundle
      outs:
        - outputs/${key}/scores.csv
