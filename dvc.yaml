stages:
  validate:
    foreach: ${datasets}
    do:
      cmd: ccn stage validate "${key}"
      deps:
        - ${item.table}
        - ${item.recipe}
        - expectations
      params:
        - datasets.${key}.source
      outs:
        - outputs/${key}/validated.json

  prepare:
    foreach: ${datasets}
    do:
      cmd: ccn stage prepare "${key}"
      deps:
        - ${item.table}
        - outputs/${key}/validated.json
        - ${item.recipe}
        - ccn_tasks/data
      params:
        - datasets.${key}
      outs:
        - outputs/${key}/prepared

  train:
    foreach: ${datasets}
    do:
      cmd: ccn stage train "${key}"
      deps:
        - outputs/${key}/prepared
        - ${item.recipe}
        - ccn_tasks/model
      params:
        - train
      outs:
        - outputs/${key}/models

  evaluate:
    foreach: ${datasets}
    do:
      cmd: ccn stage evaluate "${key}"
      deps:
        - outputs/${key}/prepared
        - outputs/${key}/models
        - ${item.recipe}
        - ccn_tasks/decision
        - ccn_tasks/evaluation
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
        - outputs/${key}/models
        - outputs/${key}/metrics.json
        - ${item.recipe}
        - ccn_tasks/bundle
      outs:
        - outputs/${key}/bundle

  score:
    foreach: ${datasets}
    do:
      cmd: ccn stage score "${key}"
      deps:
        - outputs/${key}/prepared
        - outputs/${key}/bundle
        - ${item.recipe}
      outs:
        - outputs/${key}/scores.csv
