# Deploys the flows that `ccn serve` serves to the work pool "ccn". See docs/prefect.md.
#   CCN_STUDY=/absolute/path/study.yaml prefect deploy --all
name: ccn-tasks

# The flows come from the installed package, so a worker has nothing to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

deployments:
  - name: retrain
    entrypoint: ccn_tasks.flows.unattended.retrain
    parameters:
      study: "{{ $CCN_STUDY }}"
    # One run does all that is waiting, so those that fell behind while no worker was up are cancelled.
    concurrency_limit: &one_at_a_time
      limit: 1
      collision_strategy: CANCEL_NEW
    schedules:
      - cron: "0 2 * * *"
    work_pool:
      name: ccn

  - name: score
    entrypoint: ccn_tasks.flows.unattended.score_inbox
    parameters:
      study: "{{ $CCN_STUDY }}"
    concurrency_limit: *one_at_a_time
    schedules:
      - cron: "*/5 * * * *"
    work_pool:
      name: ccn
