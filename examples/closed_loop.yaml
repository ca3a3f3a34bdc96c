# What `timeloom run` does with each week's log. closed_loop.py gives `input` and `publish.output`.
prepare:
  select_fraction: 0
  eval_fraction: 0.5
train:
  algorithm: dqn
  steps: 600
  gamma: 1
  target_rate: 0.05
  policy: {epsilon: 0.1}  # The launched policy explores, so that its log can judge the next one.
evaluate:
  fit_steps: 300
publish:
  guardrails:
    unsubscribe: {max_rise: 1%}
