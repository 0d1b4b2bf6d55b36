# A file for each benchmark, as `ccn run --table` takes it. With none, IHDP is simulated and EDU is a stand-in.
tables:
  ihdp: null
  edu: null

# `steps` are those of the paper's architecture. The curve is on EDU, cut to these numbers of training rows.
forms:
  full:
    ihdp: {repetitions: 100, steps: 20000}
    edu: {repetitions: 10, steps: 50000}
    curve: {repetitions: 3, steps: 20000, rows: [250, 500, 1000, 2000, 4000]}
  quick:
    ihdp: {repetitions: 2, steps: 6000}
    edu: {repetitions: 2, steps: 4000}
    curve: {repetitions: 1, steps: 4000, rows: [300, 1000, 3000]}
