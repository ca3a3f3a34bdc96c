# Every morning: timeloom run daily_loop.yaml --output out --overwrite
loop:
  days: 21
join:
  decisions: warehouse/decisions # user_id, sent_at, and the predictor's action and probability
  key: user_id
  time: sent_at
  outcomes: warehouse/orders
  outcome_time: ordered_at
  value: amount
  window: 12h
  snapshots: warehouse/users # partitioned by ds
  max_age: 3d
prepare:
  map: {reward: amount}
  features: [f_*]
publish:
  output: serving/policy.onnx
  policy: {epsilon: 0.25} # It explores, so that its log can judge the next one.
