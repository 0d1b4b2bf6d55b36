# The experiments of Zhou, Carson and Carlson (2022). `make paper` runs them: see docs/paper.md.
vars:
  - names:
      forms: [full, quick]
      benchmarks: [ihdp, edu]
      architectures: [monotone, paper]

stages:
  draw:
    matrix:
      form: ${names.forms}
      benchmark: ${names.benchmarks}
    cmd: python -m benchmarks.paper draw ${item.form} ${item.benchmark}
    deps: [../ccn_tasks/datasets, ../benchmarks/paper/runs.py]
    params:
      - tables.${item.benchmark}
      - forms.${item.form}.${item.benchmark}.repetitions
    outs:
      - outputs/${item.form}/draws/${item.benchmark}

  fit:
    matrix:
      form: ${names.forms}
      benchmark: ${names.benchmarks}
      architecture: ${names.architectures}
      method: [ccn, fccn, no-wass, no-assign]
    cmd: python -m benchmarks.paper fit ${item.form} ${item.benchmark} ${item.architecture} ${item.method}
    deps: ["outputs/${item.form}/draws/${item.benchmark}", ../ccn_tasks, ../benchmarks/paper/runs.py]
    params:
      - forms.${item.form}.${item.benchmark}
    outs:
      - outputs/${item.form}/runs/${item.benchmark}-${item.architecture}-${item.method}

  curve:
    matrix:
      form: ${names.forms}
      architecture: ${names.architectures}
    cmd: python -m benchmarks.paper curve ${item.form} ${item.architecture}
    deps: ["outputs/${item.form}/draws/edu", ../ccn_tasks, ../benchmarks/paper/runs.py]
    params:
      - forms.${item.form}.curve
    outs:
      - outputs/${item.form}/runs/curve-${item.architecture}.csv

  report:
    foreach: ${names.forms}
    do:
      cmd: python -m benchmarks.paper report ${item}
      deps: ["outputs/${item}/runs", ../benchmarks/paper/report.py, ../ccn_tasks/datasets/paper_figures.py]
      outs:
        - outputs/${item}/report
