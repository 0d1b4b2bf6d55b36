# Each data set goes through every stage of dvc.yaml. To add your own:
#   mine: {source: study.yaml, table: mine.csv}
datasets:
  ihdp:
    source: ihdp
    table: data/ihdp.csv
    repetitions: 100 # drawn and versioned; `train.repetitions` says how many are trained
    first_seed: 0
  edu:
    source: edu
    table: data/edu.csv
    repetitions: 10
    first_seed: 0

# null leaves a value to the architecture. See docs/models.md.
train:
  repetitions: 2
  method: FCCN
  architecture: monotone
  learner: T
  alpha: null
  beta: null
  members: 4
  steps: null
  seed: 0
